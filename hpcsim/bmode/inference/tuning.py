"""Every tuned number of `robust`, with its reason. benchmarks/ablation.py switches off those that make a term.

Powers are in units of a typical channel's noise, unless they say otherwise.
"""

# The noise fit. Each triple is for the logarithm of the level, that of the knee's power, and the slope.
NOISE_PRIOR_COMMON = (0.6, 4.0, 0.7)  # wider than any `errors`, so that the data decide
NOISE_PRIOR_OWN = (0.3, 1.5, 0.4)  # narrower, so that a channel which the Galaxy hides follows the others
NO_KNEE, KNEE_SLOPE = (
    -4.0,
    2.0,
)  # the prior's centre where the table has no knee: 2% more power at ell = 2 lmin
# Of the foregrounds' rank, at each step. A rank that is high at first would take a noisy channel for a foreground.
RANK_SHARES = (0.6, 0.6, 0.7, 0.8, 0.8, 0.9, 0.9, 0.9, 0.9)
ANGLE_MODES = (
    100  # the weight of the data against the angles' prior, kept low since Galaxies too turn with frequency
)

# The ILC
MAX_COMPONENTS = 10  # differences. Even ECHO's tenth is noise
FAMILY_POWERS = (0.02, 1.0)  # µK_RJ² of dust at 353 GHz, at the highest multipoles and at the lowest
SLOPE_VARIANCE = 6.4  # of the slope that is fitted on one mode of pure noise
SLOPE_SCATTER = (0.1, 0.3)  # of true slopes about the typical one, in the family: a floor, and a share of it

# The weights
BAND_PEAKS = (9, 22)  # ell: above the reionization bump, and where lensing has taken over
BAND_PEAKS_WITHOUT_LOW = (0.5, 0.9)  # the same as shares of the range of ln ell
# Each neighbourhood's bands and FWHM in degrees; those that weigh each band; and what is added to each variance.
# A neighbourhood holds some 30 to 500 modes, and the lowest band has too few for one of its own.
NEIGHBOURHOODS = (
    (((0, 1, 2), 60), ((0, 1, 2), 25), ((1,), 45), ((2,), 25)),
    ((0, 1, 2), (0, 1, 2, 3), (1, 3)),
    0.3,
)
NEIGHBOURHOODS_WITHOUT_LOW = (
    (((0,), 60), ((1,), 60), ((2,), 60), ((0, 1), 30)),
    ((0, 3), (1, 3), (2,)),
    0.01,
)
WIENER_GATE, FREE_GATE = 0.5, 0.15  # a unit output's change of the Wiener weights, and of weights beyond them

# The error model
FIRST_RESIDUAL, FIRST_TEMPLATES = 0.2, 0.07  # where training starts, which is near where it ends
RED_SLOPE, RED_PIVOT = -2.5, 5  # of the residual's red term, which falls as a Galaxy's spectrum does
RESIDUAL_SLOPE = -1.0  # above the low multipoles: between a Galaxy's and that of white index variations
RINGING = 0.3  # of the error that the weights keep out, in the last two multipoles. Validation gave 0.1 to 1
TEMPLATE_TILT = 0.5  # of a template's second band, since weights clean that band better than the first

# The loss
LENSING_LEVEL = 2e-6  # µK²: an error far below the lensing B modes is not worth lowering
BIAS_WEIGHT = (
    1.0  # the residual counts this much more than noise, since it is a bias. At 3, limits were wider
)
TAIL = 0.3  # degrees of freedom for each mode of Student's t, so that extreme Galaxies do not set the error of all
LOWEST_ELL, LOWEST_SHARE = 6, 0.6  # nearly all that is known of a small r comes from up to here
HIGH_WEIGHT = 0.3  # of the high multipoles, which only measure lensing

# The spectrum and the likelihood
RAMP = 6  # multipoles over which the low ones, which may be far brighter, are filtered out
EVEN_LMAX = 50  # above it, the filtered map has the same power in each octave
FIDUCIAL_R = 1e-3  # for the weights of the spectrum: about the limit that a satellite reaches
LOW_SPREADS = (
    0.15,
    1.0,
    1.0,
)  # in ln power: of the fitted noise under 1/f, the white residual, and the templates
HIGH_NOISE_SPREAD = 1.5  # times the sample variance of the ILC's modes
SHAPE_SPREAD, SHAPE_OWN, SHAPE_BEND = (
    0.5,
    0.3,
    0.6,
)  # the residual's: rms, each band's own share, length in ln ell
HOLES = 2.5  # the gain that filling holes may add, over their share of the area

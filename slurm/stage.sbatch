#!/bin/bash
# {% block purpose %}{% endblock %}

#SBATCH --job-name={{ name }}-{{ stage }}
#SBATCH --chdir="{{ folder }}"
#SBATCH --output=logs/slurm-{{ stage }}-%j.out
#SBATCH --open-mode=append
#SBATCH --nodes={{ wants.nodes }}
#SBATCH --ntasks={{ wants.tasks }}
#SBATCH --time={{ wants.time }}
{% if wants.memory %}
#SBATCH --mem={{ wants.memory }}
{% endif %}
{% if site.account %}
#SBATCH --account={{ site.account }}
{% endif %}
{% if wants.partition or site.partition %}
#SBATCH --partition={{ wants.partition or site.partition }}
{% endif %}
#SBATCH --requeue
#SBATCH --signal=B:USR1@{{ site.warning_seconds }}
{% for option in site.options + wants.options %}
#SBATCH {{ option }}
{% endfor %}

# SLURM sends USR1 shortly before the time limit. Every finished chunk and epoch is on disk by then.
warned= pid=
trap 'warned=yes; [ -z "$pid" ] || kill -USR1 "$pid"' USR1

set -e
{% for line in site.setup %}
{{ line }}
{% endfor %}
set +e

{% if stage in ("simulate", "train") %}
# A requeued job counts its steps from 0 again, and MPICH names its shared memory after the step. Skip the steps
# of earlier attempts, which leave that memory behind if they are killed while MPI starts.
for _ in $(seq 1 "${SLURM_RESTART_COUNT:-0}"); do srun --nodes=1 --ntasks=1 --mpi=none true; done

{% endif %}
status={{ requeue_status }}
if [ -z "$warned" ]; then
    {{ python | quote }} -P -m hpcsim {{ stage }} {{ job | quote }} \
        --out {{ folder | quote }}{% block launch %} \
        --ranks {{ wants.tasks }} --launcher {{ site.launcher | quote }}{% endblock %} &
    pid=$!
    wait "$pid"; status=$?
    if [ -n "$warned" ]; then wait "$pid"; status=$?; fi  # the signal cut the first wait short
fi

if [ -n "$warned" ] && [ "$status" -ne 0 ]; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt {{ site.max_requeues }} ]; then
        scontrol requeue "$SLURM_JOB_ID" && sleep 30  # SLURM ends this attempt
    else
        echo "Out of time after {{ site.max_requeues }} requeues. Give the stage more time, and submit again."
    fi
fi
exit "$status"

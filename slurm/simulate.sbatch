{% extends "stage.sbatch" %}
{% block purpose %}MPI ranks simulate into sims.zarr.{% endblock %}

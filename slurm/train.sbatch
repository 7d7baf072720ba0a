{% extends "stage.sbatch" %}
{% block purpose %}Each task is one Horovod rank, and takes a share of every batch.{% endblock %}

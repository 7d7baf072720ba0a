{% extends "reduce.sbatch" %}
{% block purpose %}Each task scores test skies as a Dask worker, and this process writes report/index.html.{% endblock %}

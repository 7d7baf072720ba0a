{% extends "stage.sbatch" %}
{% block purpose %}A Dask scheduler runs here, and each task is one of its workers.{% endblock %}
{% block launch %}{{ super() }}{% if site.interface %} --interface {{ site.interface | quote }}{% endif %}{% endblock %}

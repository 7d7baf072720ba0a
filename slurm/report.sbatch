{% extends "stage.sbatch" %}
{% block purpose %}One process scores the estimators and writes report/index.html.{% endblock %}
{% block launch %}{% endblock %}

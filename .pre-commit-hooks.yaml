- id: initcheck
  name: initcheck
  description: Checks the initialization of the models that the changed specs describe.
  entry: initcheck run --quiet
  # The project's own environment, since a model needs its dependencies.
  language: system
  files: (^|/)initcheck/[^/]+\.ya?ml$|\.initcheck\.ya?ml$
  require_serial: true

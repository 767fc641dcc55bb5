load_from:
  - python_module:
      module_name: lm_assets.definitions
      working_directory: .

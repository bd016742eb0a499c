def add_commands(app, registry):
    pass

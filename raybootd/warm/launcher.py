"""A twin's main program: `python - WORDS <launcher.py`, so that a twin can never run the job's script by mistake."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]

    from raybootd.warm import twin

    script, variables = twin.wait_for_a_start()
    try:
        with open(script, "rb") as file:
            code = compile(file.read(), script, "exec", dont_inherit=True)
        exec(code, variables)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise

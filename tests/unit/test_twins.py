"""Programs that try to tell a twin from a cold start. Each runs both ways, in real processes without Ray."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from raybootd.agent.warm import choice, recipes, script, twins
from raybootd.agent.warm.recipes import Import, Recipe
from raybootd.keeper import spawn, tree
from raybootd.rayctl.warm import WaitingActor
from tests import libraries
from tests.hosts import JOBS, until

SHOW = "print(slow.VERSION, slow.COPIED)\n"


class Scene:
    """A script, an installed library `slow`, and a twin that is told to import `imports`."""

    def __init__(self, folder, program, source=None, imports=("slow",)):
        self.folder, self.said = folder, []
        self.script = folder / "job" / "program.py"
        self.script.parent.mkdir()
        self.script.write_text(textwrap.dedent(program))
        self.argv = [sys.executable, str(self.script), "an argument"]
        packages = libraries.install(folder, source=source and textwrap.dedent(source))
        self.env = os.environ | {"PYTHONPATH": f"{packages}:{JOBS}", tree.OWNER: f"job:{folder}"}
        imports = tuple(Import(one) if isinstance(one, str) else one for one in imports)
        python, arguments = (sys.executable,), ("an argument",)
        self.wanted = twins.Wanted("k", "it", 1, python, str(self.script), arguments, self.env, imports)
        self.twins = twins.Twins(folder, self.said.append)

    async def make(self):
        """The twin, or None if it gave up."""
        self.making = asyncio.create_task(self.twins.make(self.wanted))
        async with asyncio.timeout(120):
            while not (self.making.done() or any(twin.ready for twin in self.twins.all)):
                await asyncio.sleep(0.01)
        return next(iter(self.twins.all), None)

    def compare(self, meanwhile=lambda: None, **variables):
        """Asserts that both starts print the same. Returns that, and why the twin refused."""
        env = self.env | variables

        async def through_twin():
            twin, reasons = await self.make(), []
            twin.answer = reasons.append
            meanwhile()
            ours, theirs = os.pipe()
            with os.fdopen(theirs, "wb") as output:
                assert spawn.through_twin(twin.socket, self.argv, env, stdout=output, stderr=output)
            await self.making
            with os.fdopen(ours) as printed:
                return printed.read(), reasons[0]

        warm, reason = asyncio.run(through_twin())
        cold = subprocess.run(self.argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert warm == cold.stdout
        return warm, reason


@pytest.fixture(autouse=True)
def patient_keeper(monkeypatch):
    monkeypatch.setattr(spawn, "TWIN_LIMIT", 30)


def test_a_program_sees_the_same_in_a_twin_which_had_its_library_loaded(tmp_path):
    program = f"""
        import json, sys, time
        from portrait import portrait
        began, seen = time.time(), portrait()
        del seen["leads its group"]
        print(json.dumps(seen | {{"words": [sys.argv, sys.orig_argv]}}, sort_keys=True))
        if began > sys.modules["slow"].BEGAN:
            open("{tmp_path}/early", "w")
    """
    printed, reason = Scene(tmp_path, program).compare(RAYBOOTD_ATTEMPT="2")
    assert not reason
    assert (tmp_path / "early").exists()
    assert json.loads(printed.splitlines()[1])["variables"]["RAYBOOTD_ATTEMPT"] == "2"


@pytest.mark.parametrize(
    ("program", "last_line"),
    [
        ("import os; os.environ['SLOW_SETTING'] = 'late'; import slow;" + SHOW, "1 late"),
        ("import os; print(os.environ.get('SLOW_WAS_HERE'))", "None"),
        (
            "import sys, importlib.util as u; print(bool(u.find_spec('slow')), 'slow' in sys.modules)",
            "True False",
        ),
        ("import sys, os; sys.modules['slow'] = os; import slow; print(slow.__name__)", "os"),
        ("import slow, importlib; print(importlib.reload(slow).VERSION)", "1"),
        ("import slow; raise KeyError(7)", "KeyError: 7"),
        ("import slow, atexit; atexit.register(print, 'at exit')", "at exit"),
        ("import slow; print(open('/proc/self/cmdline').read().split('\\0')[2])", "an argument"),
        (
            "import slow, multiprocessing as m\ndef f(): print(slow.VERSION)\n"
            "if __name__ == '__main__': p = m.get_context('spawn').Process(target=f); p.start(); p.join()",
            "1",
        ),
        (
            "import os, sys; folder = os.path.dirname(__file__) + '/own'; os.makedirs(folder, exist_ok=True)\n"
            "open(folder + '/slow.py', 'w').write('VERSION = COPIED = 9'); sys.path.insert(0, folder)\n"
            "import slow;" + SHOW,
            "9 9",
        ),
    ],
)
def test_what_a_program_does_around_an_import_has_its_usual_effect(tmp_path, program, last_line):
    printed, reason = Scene(tmp_path, program).compare()
    assert (printed.splitlines()[-1], reason) == (last_line, "")


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("site-packages/slow.py", "VERSION = COPIED = 9", "slow.py has changed"),
        ("job/slow.py", "VERSION = COPIED = 9", "would now import"),
        ("job/program.py", "print(9, 9)", "program.py has changed"),
        ("site-packages/plugin.py", "", "has been installed"),
    ],
)
def test_a_file_that_has_changed_makes_the_start_cold(tmp_path, file, text, reason):
    scene = Scene(tmp_path, "import slow;" + SHOW)
    assert reason in scene.compare(lambda: (tmp_path / file).write_text(text))[1]


def test_a_settings_file_that_the_import_had_looked_for_makes_the_start_cold(tmp_path):
    source = f"import os; VERSION = COPIED = os.path.exists('{tmp_path}/slow.ini')"
    printed, reason = Scene(tmp_path, "import slow;" + SHOW, source).compare((tmp_path / "slow.ini").touch)
    assert (printed, reason) == ("True True\n", f"{tmp_path}/slow.ini has changed")


@pytest.mark.parametrize("name", ["SLOW_SETTING", "PYTHONHASHSEED", "RAYBOOTD_ATTEMPT"])
def test_a_variable_that_differs_makes_the_start_cold(tmp_path, name):
    source = f"import os; VERSION = COPIED = os.environ.get('{name}')"
    printed, reason = Scene(tmp_path, "import slow;" + SHOW, source).compare(**{name: "7"})
    assert printed == "7 7\n"
    assert name in reason


@pytest.mark.parametrize(
    "found",
    [
        "dict(os.environ).get('ITS_LEVEL')",
        "os.environ.copy()",
        "[value for name, value in os.environ.items() if name.startswith('ITS_')]",
    ],
)
def test_a_library_that_goes_through_the_variables_sees_one_that_was_set_late(tmp_path, found):
    program = "import os; os.environ['ITS_LEVEL'] = 'high'; import slow; print('high' in str(slow.COPIED))"
    assert "True" in Scene(tmp_path, program, f"import os; VERSION = COPIED = {found}").compare()[0]


def test_a_search_for_its_own_variables_does_not_keep_a_library_out_of_twins(tmp_path):
    source = "import os; OWN = [value for name, value in os.environ.items() if name.startswith('ITS_')]"
    scene = Scene(tmp_path, "import slow", source, [Import("slow", changed=frozenset({"RANK"}))])
    assert scene.compare(RAYBOOTD_ATTEMPT="2") == ("", "")


def test_a_seeded_program_draws_the_same_numbers_after_an_import_that_draws_too(tmp_path):
    program = "import random; random.seed(1); import slow; print(slow.DRAWN, random.random())"
    assert Scene(tmp_path, program, "import random; DRAWN = random.random()").compare()[1] == ""


def test_twins_share_no_seed(tmp_path):
    drawn = set()
    for name in "ab":
        (tmp_path / name).mkdir()
        program = f"import slow, random; open('{tmp_path}/{name}/drawn', 'a').write(f'{{random.random()}} ')"
        Scene(tmp_path / name, program).compare()
        drawn.update((tmp_path / name / "drawn").read_text().split())
    assert len(drawn) == 4


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import mine", "mine.py, which is the user's own code"),
        ("import signal; signal.signal(signal.SIGTERM, print)", "handles a signal"),
        ("import random; random.seed(1)", "seeds `random`"),
        ("import os; os.chdir('/')", "changes the working folder"),
        ("raise SystemExit(3)", "importing slow failed"),
        ("import os; os.abort()", "has died"),
    ],
)
def test_an_import_that_cannot_be_done_early_is_not(tmp_path, source, reason):
    scene = Scene(tmp_path, "import slow", source)
    (scene.script.parent / "mine.py").write_text(f"open('{tmp_path}/ran', 'w')")
    assert asyncio.run(scene.make()) is None
    assert reason in scene.said[-1]
    assert not (tmp_path / "ran").exists()


def test_no_twin_imports_what_reads_a_variable_that_the_job_sets_first(tmp_path):
    scene = Scene(tmp_path, "", imports=[Import("slow", changed=frozenset({"SLOW_SETTING"}))])
    assert asyncio.run(scene.make()) is None
    assert "reads SLOW_SETTING as it is imported, and the job changes that first" in scene.said[-1]


def test_a_folder_that_the_twin_has_too_is_not_taken_to_hide_its_libraries(tmp_path):
    (later := tmp_path / "later").mkdir()
    (later / "slow.py").touch()
    scene = Scene(tmp_path, "import slow;" + SHOW, imports=[Import("slow", folders=frozenset({str(later)}))])
    scene.env["PYTHONPATH"] += f":{later}"
    assert scene.compare() == ("slow is imported\n1 None\n", "")


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_twins_go_when_memory_is_short_and_before_rays_monitor_would_kill(tmp_path, monkeypatch):
    scene = Scene(tmp_path, "import slow")

    async def fill_memory():
        pid = (await scene.make()).pid
        assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
        monkeypatch.setattr(twins.limits, "memory_in_use", lambda: 0.9)
        watch = asyncio.create_task(scene.twins.watch_memory())
        await asyncio.wait([scene.making], timeout=30)
        watch.cancel()
        return pid

    pid = asyncio.run(fill_memory())
    until(lambda: has_ended(pid), 30)
    assert scene.said[-1] == "memory is short, so 1 twins are ended"
    assert scene.twins.next_to_make([scene.wanted]) is None


def test_an_idle_twin_ends_with_its_agent(tmp_path):
    async def drop_link():
        twin = await Scene(tmp_path, "import slow").make()
        pid = twin.pid
        twin.link.close()
        await twin.link.wait_closed()
        until(lambda: has_ended(pid), 30)
        return twin.socket

    assert spawn.through_twin(asyncio.run(drop_link()), [], {}) is None


def test_a_drivers_twin_imports_only_what_stands_before_the_first_statement(tmp_path):
    program = tmp_path / "job.py"
    program.write_text('"""A job."""\nimport os, a.b\nfrom c import d\nos.environ["X"] = "1"\nimport torch\n')
    assert script.leading_imports(str(program), 1) == (Import("os"), Import("a.b"), Import("c", ("d",)))
    assert script.split([sys.executable, "-u", str(program), "x.py"], os.environ) == 2
    assert script.split([sys.executable, "-c", str(program)], os.environ) is None
    assert script.split(["sh", str(program)], os.environ) is None


def recipe(name, *modules, count=1, seen=0.0):
    return Recipe("", name, {}, "1", tuple(map(Import, modules)), count, seen)


@pytest.mark.parametrize(
    ("waiting", "reason"),
    [
        ([("Trainer", "1"), ("Server", "1")], "whose imports differ"),
        ([("Trainer", "1"), ("Stranger", "1")], "may be for a Stranger"),
        ([("Trainer", "8")], "may be for a Trainer"),
        ([], "no actor waits"),
    ],
)
def test_a_worker_starts_cold_unless_it_is_known_what_it_is_for(waiting, reason):
    known = [recipe("Trainer", "torch"), recipe("Server", "jax")]
    assert choice.choose(known, {}, [WaitingActor("Trainer", "1")] * 2) == known[0]
    with pytest.raises(choice.Cold, match=reason):
        choice.choose(known, {}, [WaitingActor(*actor) for actor in waiting])


def test_recipes_add_up_across_nodes_and_are_forgotten_in_time():
    shared = recipes.encode(recipes.merged({}, [recipe("Trainer", "torch", count=8)], 0))
    both = recipes.merged({}, [*recipes.decode(shared), recipe("Trainer", "jax")], 0)
    assert list(both.values()) == [recipe("Trainer", "torch", "jax", count=8)]
    assert recipes.merged(both, [], recipes.KEPT_FOR) == {}

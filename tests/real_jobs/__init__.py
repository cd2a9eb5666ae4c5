"""Jobs on real libraries, whose results under raybootd must be those under plain Ray."""

import pytest

pytest.register_assert_rewrite("tests.real_jobs.harness")

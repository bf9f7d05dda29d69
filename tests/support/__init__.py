"""What the tests share. The fixtures that hand these out are in conftest.py."""

import pytest

pytest.register_assert_rewrite("support.gate", "support.raw")

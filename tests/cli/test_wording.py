"""The words of a message agree with its numbers."""

from pathlib import Path

from support import small_transpose

from kernelctl.wording import counted, share


def test_only_one_is_singular():
    assert [counted(count, "cubin") for count in (0, 1, 2, 1024)] == ["0 cubins", "1 cubin", "2 cubins", "1,024 cubins"]
    assert [counted(count, "entry", "entries") for count in (1, 2)] == ["1 entry", "2 entries"]


def test_the_noun_of_a_share_follows_the_total_and_its_verb_the_part():
    found = [share(count, total, "config", "remains", "remain") for count, total in ((1, 1), (1, 4), (2, 4))]
    assert found == ["1 of 1 config remains", "1 of 4 configs remains", "2 of 4 configs remain"]


def test_the_commands_speak_of_one_config_in_the_singular(cli):
    kernel = small_transpose(params={"TILE": [32], "ROWS": [8], "PAD": [1]})
    problem = ["-p", "m=64", "-p", "n=64", "--target", "sm90"]
    assert "1 of 1 config remains" in cli("candidates", kernel, *problem).stdout
    assert "1 config to try" in cli("tune", kernel, *problem, "--timing", "model", "--tables", "tables").stderr
    built = cli("build", kernel, "--tables", "tables", "--out", "bundle").stdout
    assert built == "0 measured and 1 estimated entry; 0 stale\nWrote 1 cubin for sm90 to bundle\n"
    Path("space.csv").write_text("TILE,time_ms\n32,1.5\n")
    assert "\n1 config, the best at 1.5 ms" in cli("replay", "space.csv", "--runs", 1).stdout

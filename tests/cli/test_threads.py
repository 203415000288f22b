from tests.support.graphs import ask, chain, config, say


def ids(result):
    return [thread["thread_id"] for thread in result.json]


def test_the_table_shows_the_latest_first(cli, saver, talk):
    talk("old", "new")
    saver.pin("old")
    saver.set_ttl("new", 30 * 86400)
    _, new, old = [line.split() for line in cli("threads").out.splitlines()]
    assert (new[0], new[1], new[3], new[-1]) == ("new", "idle", "3", "30d")
    assert (old[0], old[-1]) == ("old", "pinned")


def test_filters(cli, saver, talk):
    talk("ann:1", "bob:1")
    chain(saver, ask).invoke(say("hi"), config("ann:2"))
    assert ids(cli("threads", "--json", "--prefix", "ann:")) == ["ann:2", "ann:1"]
    assert ids(cli("threads", "--json", "--status", "waiting")) == ["ann:2"]
    assert ids(cli("threads", "--json", "--idle-for", "1h")) == []


def test_paging(cli, talk):
    talk("a", "b", "c")
    first = cli("threads", "--json", "--limit", 2)
    assert ids(first) == ["c", "b"] and "--limit 0" in first.err
    rest = cli("threads", "--json", "--limit", 0, "--after", first.json[-1]["cursor"])
    assert ids(rest) == ["a"] and rest.err == ""


def test_an_id_stays_text(cli, talk):
    thread_id = "[red]a[/red]:smile:\x1b[2J\n\u202e\ud800" + "x" * 200
    talk(thread_id)
    assert r"[red]a[/red]:smile:\x1b[2J\n\u202e\ud800" + "x" * 200 in cli("threads").out
    assert ids(cli("threads", "--json")) == [thread_id]


def test_a_damaged_thread_is_reported_and_hides_no_other(cli, talk, damage):
    talk("good", "bad")
    damage("bad")
    result = cli("threads", "--json")
    assert ids(result) == ["good"] and "'bad'" in result.err

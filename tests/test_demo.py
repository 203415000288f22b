import pytest

from redis_saver.demo import run, run_demo, scenes
from tests.support.servers import RedisServer


@pytest.fixture
def server():
    with RedisServer(password="hunter2") as server:
        yield server


def test_the_demo_shows_all_four_scenes_on_a_private_server(capsys):
    assert run_demo(None)
    output = capsys.readouterr().out
    assert "100 of 100 turns" in output
    assert output.count("ok: ") == 4


def test_on_a_given_server_it_touches_only_its_own_keys_and_cleans_up(server, monkeypatch):
    monkeypatch.setattr(scenes, "TURNS_EACH", 2)
    with server.client() as client:
        client.set("theirs", "value")
        assert run_demo(server.url)
        assert client.get("theirs") == b"value"
        # Each deleted thread leaves only a marker, which expires.
        markers = set(client.keys()) - {b"theirs"}
        assert len(markers) <= len(scenes.SCENES)
        for key in markers:
            assert key.startswith(b"redis-saver-demo-")
            assert client.ttl(key) > 0


def test_it_fails_when_a_turn_is_missing(server, monkeypatch, capsys):
    stored_messages = scenes.Stage.stored_messages
    monkeypatch.setattr(scenes.Stage, "stored_messages", lambda stage: stored_messages(stage)[4:])
    monkeypatch.setattr(scenes, "TURNS_EACH", 2)
    monkeypatch.setattr(run, "SCENES", {"shared": scenes.SCENES["shared"]})
    assert not run_demo(server.url)
    assert "WRONG: 7 of 8 turns" in capsys.readouterr().out


def test_a_wrong_password_is_reported_without_being_shown(server, capsys):
    assert not run_demo(server.url.replace("hunter2", "hunter3"))
    output = capsys.readouterr().out
    assert "FAILED" in output
    assert "hunter3" not in output

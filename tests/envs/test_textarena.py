"""The adapter for TextArena, on its own games."""

import re

import pytest

import envs
from t2spo_ray.errors import ConfigError
from tests.chats import play

textarena = pytest.importorskip("textarena")
TEXT = ["env.context=conversation", "env.reply=text", "env.max_steps=12"]
TIC_TAC_TOE = "textarena:TicTacToe-v0"


def first_free(text):
    return re.findall(r"Available Moves: '(\[\d\])'", text)[-1]


def test_a_game_for_one_has_the_librarys_rewards_and_states_no_success():
    env, theirs, rewards = envs.make("textarena:GuessTheNumber-v0"), textarena.make("GuessTheNumber-v0"), set()
    for seed in range(8):
        seen, guess = env.reset(str(seed)), 0
        theirs.reset(num_players=1, seed=seed)
        assert "Guess The Number" in seen.text
        while not seen.done:
            seen = env.step(str(guess := guess + 1))
            assert seen.done == theirs.step(str(guess))[0] and not seen.rejected
            assert seen.done or re.fullmatch(r"The target number is \w+\.", seen.text)
        assert (seen.reward, seen.success) == (theirs.close()[0][0], None)
        rewards.add(seen.reward == 1)
    assert rewards == {True, False}


def test_an_invalid_move_is_rejected_and_a_second_loses():
    env = envs.make(TIC_TAC_TOE)
    for task in "01":
        env.reset(task)
        first, second = env.step("pass"), env.step("pass")
        assert (first.rejected, first.done, "invalid move" in first.text) == (True, False, True)
        assert (second.rejected, second.done, second.reward, second.success) == (True, True, -1, False)


def test_the_policy_takes_each_seat_against_a_random_opponent_that_the_task_decides():
    def game(task):
        (episode,), _ = play(TIC_TAC_TOE, first_free, *TEXT, task=str(task))
        return (
            [step.observation for step in episode.steps] + [episode.final_observation],
            episode.score,
            episode.success,
        )

    games = [game(task) for task in range(6)]
    assert games[3] == game(3) and {score for _, score, _ in games} >= {1, -1}
    for task, (texts, score, success) in enumerate(games):
        assert f"You are Player {task % 2}" in texts[0] and all(text.count("Current Board") == 1 for text in texts)
        assert (f"Player {task % 2} has won" in texts[-1]) == success == (score == 1)


@pytest.mark.parametrize(
    "id", ["ConnectFour-v0", "Nim-v0", "KuhnPoker-v0", "IteratedRockPaperScissors-v0", "Othello-v0"]
)
def test_the_random_opponent_plays_whole_games_of_valid_moves(id):
    env = envs.make(f"textarena:{id}")
    for task in "01":
        seen = env.reset(task)
        while not seen.done:
            seen = env.step(env.inner._random_move(env.inner._seen[int(task)]))
        assert not any(each["invalid_move"] for each in env.inner._game.state.game_info.values())


def test_an_opponent_can_be_a_function_and_one_that_forfeits_at_once_moves_second(tmp_path):
    (tmp_path / "rival.py").write_text("def centre(text): return '[4]'\ndef never(text): return 'no'\n")
    assert "in cell 4" in envs.make(TIC_TAC_TOE, opponent=f"{tmp_path}/rival.py:centre").reset("1").text
    env = envs.make(TIC_TAC_TOE, opponent=f"{tmp_path}/rival.py:never")
    assert "You are Player 0" in env.reset("1").text and env.step("[0]").success


@pytest.mark.parametrize(("task", "steps", "score"), [("256", 4, 1), ("257", 3, -1)])
def test_in_self_play_the_policy_answers_both_seats_and_only_its_own_are_steps(task, steps, score):
    (episode,), engine = play(TIC_TAC_TOE, first_free, *TEXT, "env.options.opponent=self", task=task)
    seat = int(task) % 2
    assert [step.action for step in episode.steps] == [f"[{cell}]" for cell in range(seat, 7, 2)]
    assert (len(episode.steps), episode.score, len(engine.requests)) == (steps, score, 7)
    prompts = [engine.chat.tokenizer.decode(request.prompt.ids) for request in engine.requests]
    assert [re.findall(r"You are Player (\d)", each) for each in prompts] == [[str(at % 2)] for at in range(7)]


def test_self_play_is_evaluated_against_a_fixed_opponent():
    (episode,), engine = play(TIC_TAC_TOE, first_free, *TEXT, "env.options.opponent=self", task="1")
    assert len(engine.requests) == len(episode.steps)


def test_a_wrong_game_or_opponent_says_what_to_write():
    with pytest.raises(ConfigError, match=r"nearest are.*TicTacToe-v0"):
        envs.make("textarena:TicTacToe")
    with pytest.raises(ConfigError, match="not for one or two players"):
        envs.make("textarena:ThreePlayerTicTacToe-v0")
    assert envs.make("textarena:QuantumTicTacToe-v0").inner._players == 2  # which also lets itself be reset for one
    with pytest.raises(ConfigError, match="use random, self or FILE"):
        envs.make(TIC_TAC_TOE, opponent="best")

"""Every way in for an image: a task file, an observation, a tool's result, and an agent's request."""

import base64
import io
import json
import pickle

import anthropic
import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from ray import cloudpickle

import envs
from actors.driver.user_files import watching_files
from actors.rollout.demonstrations import demonstrations
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError, ModelError
from t2spo_ray.method.gigpo import anchor_advantage
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.monitoring.episode_table import captioned_images, sample_episodes
from t2spo_ray.pictures import Picture, PictureError, pictures_in
from t2spo_ray.runs.episode_file import encode_steps, read_episodes, step_table
from t2spo_ray.types import Advantages
from tests.chats import call, play, play_config, play_function
from tests.helpers import episode
from tests.seeing import noise, write_seeing

CAT, DOG = Picture.of(noise(0)), Picture.of(noise(1))
SCREENS = """
from envs import Observation
from tests.seeing import noise

class Screens:
    def __init__(self, turns=3, broken=None): self.turns, self.broken = turns, broken
    def tasks(self, split): return [split]
    def reset(self, task):
        self.turn = -1
        return self.step("")
    def step(self, action):
        self.turn += 1
        shown = self.broken if self.broken and self.turn == 2 else noise(self.turn)
        return Observation("look", images=[shown], done=self.turn == self.turns)
    def tools(self):
        def shot(): return noise(1)
        def album(): return {"best": noise(1), "others": [noise(0)]}
        return [shot, album]
"""
CONVERSATION = ["env.context=conversation", "env.reply=text"]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_seeing("SmolVLM", folder)
    options = ["model.chat_template=hermes", "model.processor={do_image_splitting: false}"]
    return Chat.load(folder, load_config("agent", options))


@pytest.fixture
def screens(tmp_path):
    (tmp_path / "screens.py").write_text(SCREENS)
    return tmp_path / "screens.py"


def shown(step):
    return [span.image for span in step.whole_prompt.images]


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def test_an_image_is_read_as_a_viewer_shows_it():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    assert Picture.of(saved(noise(0, 32, 16), "JPEG", exif=sideways)).image().size == (16, 32)
    assert Picture.of(Image.new("RGBA", (2, 2))).image().getpixel((0, 0)) == (255, 255, 255)
    assert Picture.of(Image.new("CMYK", (2, 2), (0, 255, 255, 0))).image().getpixel((0, 0)) == (255, 0, 0)
    assert Picture.of(np.full((2, 2), 257 * 100, np.uint16)).image().getpixel((0, 0)) == (100, 100, 100)
    assert Picture.of(np.array(noise(0))) is Picture.of(CAT.url()) is pickle.loads(cloudpickle.dumps(CAT)) is CAT


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (b"no image", "broken, or is none of PNG"),
        (saved(noise(0), "TIFF"), "broken, or is none of PNG"),
        (CAT.data[:-200], "truncated"),
        (saved(Image.new("1", (9000, 9000)), "PNG"), "9000 by 9000 pixels"),
        ("https://example.com/cat.png", "URLs are not fetched"),
        ("missing.png", "No such file"),
        (3, "give a PIL image"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_with_its_cause(source, fault):
    with pytest.raises(PictureError, match=fault):
        Picture.of(source)


def test_a_conversation_shows_every_picture_so_far_and_a_window_the_last(screens, words):
    pictures = [Picture.of(noise(turn)) for turn in range(4)]
    (whole,), _ = play(screens, ["hello"], *CONVERSATION, words=words)
    assert [*map(shown, whole.steps)] == [pictures[:1], pictures[:2], pictures[:3]]
    assert [images for _, images in whole.observations] == [(each,) for each in pictures]
    (window,), _ = play(screens, ["hello"], words=words)
    assert [*map(shown, window.steps)] == [[each] for each in pictures[:3]]


def test_a_tools_result_shows_its_pictures(screens, words):
    replies = [call("shot", "{}"), call("album", "{}"), "hello"]
    (played,), _ = play(screens, replies, "env.reply=tools", "env.context=conversation", "env.max_steps=3", words=words)
    assert shown(played.steps[2]) == [CAT, DOG, DOG, CAT]
    assert played.steps[2].observation == '{"best":"image 1","others":["image 2"]}'


def test_a_broken_image_in_a_step_and_any_image_for_a_text_model_stop_the_run(screens, words):
    with pytest.raises(ConfigError, match=r"Screens\.step gave images, but .* No such file"):
        play(screens, ["hello"], "env.options.broken=gone.png", words=words)
    with pytest.raises(ModelError, match="takes none"):
        play(screens, ["hello"])


def test_a_picture_is_stored_and_sent_once_and_comes_back_with_its_steps(screens, words):
    sizes = []
    for turns in (4, 40):
        options = [*CONVERSATION, f"env.options.turns={turns}", "env.max_steps=40", "rollout.max_prompt_tokens=4000"]
        group, _ = play(screens, ["hello"], *options, count=4, words=words)
        content = encode_steps(step_table(group))
        sizes.append((len(content), len(pickle.dumps(group))))
        for ours, read in zip(group, read_episodes(content)[0], strict=True):
            assert read.observations == ours.observations
            assert [step.whole_prompt.images for step in read.steps] == [s.whole_prompt.images for s in ours.steps]
        assert pickle.dumps(group).count(CAT.data) == 1
        assert sum(map(len, step_table(group)["image_data"].to_pylist())) == turns + 1
    assert (np.divide(sizes[1], sizes[0]) < 12).all()


def test_steps_with_one_text_and_other_pictures_are_other_states_and_wandb_gets_their_pictures():
    group = [episode(1, ending, member=at, seen=["a", "b"]) for at, ending in enumerate(["success", "failure"])]
    config = load_config("agent", ["algorithm.name=gigpo"]).algorithm
    assert anchor_advantage(group, config).any()
    for each, picture in zip(group, (CAT, DOG), strict=True):
        each.steps[0] = each.steps[0].changed(images=(picture,))
    assert not anchor_advantage(group, config).any()
    sample = sample_episodes(step_table(group, advantages=Advantages(np.array([1.0, -1.0]))), 1)
    assert captioned_images(sample) == [(CAT, "task 0, member 0, step 0: 'look', advantage 1.00")]


def task_config(folder, train, test=None, *options):
    (folder / "reward.py").write_text("def reward(row, reply): return len(row.get('images', ()))")
    held_out = f"env.tasks.test={folder / test}" if test else "eval.every=0"
    return load_config(
        "agent", [f"env.reward={folder}/reward.py:reward", f"env.tasks.train={folder / train}", held_out, *options]
    )


def write_lines(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for name, picture in {"cat": CAT, "dog": DOG, "copy": CAT}.items():
        (tmp_path / f"pictures/{name}.png").write_bytes(picture.data)
    return tmp_path


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


PATHS = ["pictures/cat.png", "pictures/dog.png"]
SLOT = {"type": "image"}
NAMED = [{"type": "image", "path": PATHS[0]}, {"type": "image_url", "image_url": {"url": DOG.url()}}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>what is<image>there", "images": PATHS},
        {"prompt": [{"role": "user", "content": "<image>what is<image>there"}], "images": PATHS},
        {"prompt": user(SLOT, "what is", SLOT, "there"), "images": PATHS},
        {"prompt": user(NAMED[0], "what is", NAMED[1], "there")},
    ],
    ids=["verl's text", "verl's chat", "TRL's", "parts"],
)
def test_a_row_places_its_images_as_other_trainers_do(folder, words, row):
    write_lines(folder / "train.jsonl", row)
    (played,), _ = play_config(task_config(folder, "train.jsonl"), ["hello"], ["train:1"], words=words)
    (step,) = played.steps
    assert shown(step) == [*step.images] == [CAT, DOG]
    first, second = step.whole_prompt.images
    assert "what is" in words.decode(step.prompt[first.end : second.start])


def test_a_task_files_images_are_hashed_once_and_a_worker_opens_only_those_that_it_plays(folder):
    write_lines(folder / "train.jsonl", *({"prompt": "what", "images": [path]} for path in PATHS))
    config = task_config(folder, "train.jsonl").env
    with watching_files() as seen:
        before = envs.load(config).task_files.sha256()
    assert folder / "train.jsonl" in seen and not any(file.suffix == ".png" for file in seen)
    (folder / PATHS[1]).write_bytes(CAT.data)
    assert envs.load(config).task_files.sha256() != before
    (folder / PATHS[1]).unlink()
    assert envs.load(config).task_files.row("train:1")["images"] == [str(folder / PATHS[0])]


def test_a_csv_file_and_a_datasets_column_give_the_same_prompts(folder, words):
    (folder / "train.csv").write_text(f'prompt,images\nwhat, {PATHS[0]} \nwhat,\nwhat,"[""{PATHS[1]}""]"\n')
    cells = [{"bytes": CAT.data, "path": "cat.png"}, None, {"bytes": DOG.data, "path": None}]
    pq.write_table(pa.table({"prompt": ["what"] * 3, "picture": cells}), folder / "train.parquet")
    for name in ("train.csv", "train.parquet"):
        played, _ = play_config(task_config(folder, name), ["hello"], ["train:1", "train:2", "train:3"], words=words)
        assert [(shown(each.steps[0]), each.score) for each in played] == [([CAT], 1), ([], 0), ([DOG], 1)]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"prompt": "what", "images": ["gone.png"]}, "No such file"),
        ({"prompt": "what", "images": ["reward.py"]}, "broken"),
        ({"prompt": "what", "images": ["http://example.com/a.png"]}, "not fetched"),
        ({"prompt": "<image><image>", "images": PATHS[:1]}, "places for 2 images, and 1 are given"),
        ({"prompt": user(SLOT, "what")}, "places for 1 images, and 0 are given"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(folder, row, fault):
    write_lines(folder / "train.jsonl", {"prompt": "what"}, row)
    with pytest.raises(DataError, match=f"line 2: .*{fault}"):
        envs.load(task_config(folder, "train.jsonl").env).checked_tasks("train")


def test_a_held_out_picture_is_known_under_another_name_and_one_question_on_others_is_kept(folder):
    write_lines(folder / "test.jsonl", {"prompt": "what", "images": PATHS[0]})
    rows = [{"prompt": "what", "images": path, "id": 1} for path in ("pictures/copy.png", PATHS[1])]
    write_lines(folder / "train.jsonl", *rows)
    answered = [{"role": "user", "content": "what"}, {"role": "assistant", "content": "there"}]
    write_lines(folder / "demos.jsonl", *({"messages": answered, "images": row["images"]} for row in rows))
    config = task_config(folder, "train.jsonl", "test.jsonl", f"warmstart={{steps: 1, data: {folder}/demos.jsonl}}")
    spec = envs.load(config.env)
    assert spec.task_files.with_same_prompts(["train:1", "train:2"], ["test:1"]) == {"train:1"}
    assert [pictures_in(each.messages) for each in demonstrations(spec, config)] == [(DOG,)]


def ask_chat(endpoint, url):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    client.chat.completions.create(model="m", messages=user("what", {"type": "image_url", "image_url": {"url": url}}))


def ask_responses(endpoint, url):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    client.responses.create(model="m", input=user("what", {"type": "input_image", "image_url": url}))


def ask_messages(endpoint, url):
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    source = inline if url.startswith("data:") else {"type": "url", "url": url}
    client = anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key)
    client.messages.create(model="m", max_tokens=9, messages=user("what", {"type": "image", "source": source}))


@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_messages])
def test_the_endpoint_takes_inline_images_and_no_others(folder, words, ask):
    def agent(endpoint):
        broken = "data:image/png;base64," + base64.b64encode(CAT.data[:-200]).decode()
        paths = [str(folder / PATHS[0]), (folder / PATHS[0]).as_uri(), f"{endpoint.base_url}/models"]
        for url, fault in [*((path, "must be inline") for path in paths), (broken, "truncated")]:
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=fault):
                ask(endpoint, url)
        ask(endpoint, CAT.url())
        return True

    played, _ = play_function(folder, agent, words=words)
    assert [(shown(step), step.images) for step in played.steps] == [([CAT], (CAT,))]

import json
import pickle

import pytest

from relight import gate
from relight.errors import Error, JobError
from relight.job import credentials
from relight.job.check import is_job_with_secrets
from relight.job.model import changed, load_job, parse_job
from relight.run.events import Line, Point
from relight.run.model import Commit
from relight.storage.store import Store

S = "FAKE_s3cr3t"
RANDOM = "FAKE9f8a7b6c5d4e3f2a1b0c"


def concealed(text, secrets):
    with gate.hiding(secrets):
        return gate.conceal(text)


def test_a_secret_that_holds_another_is_hidden_whole():
    assert concealed("x=hunter2-long!", ["hunter2", "hunter2-long"]) == "x=***!"


def test_each_line_of_a_secret_is_hidden():
    assert concealed("a BEGIN b\nc body d", ["BEGIN\n\nbody"]) == "a *** b\nc *** d"


def test_a_short_secret_does_not_garble_output():
    assert concealed("step 1 of 10", ["1"]) == "step 1 of 10"


def test_a_secret_is_hidden_as_repr_and_as_a_url_spell_it():
    assert (
        concealed(r"{'a': 'p\\ss/word'} ?a=p%5Css%2Fword", [r"p\ss/word"]) == "{'a': '***'} ?a=***"
    )


def test_a_secret_stays_hidden_until_its_last_run_has_ended():
    with gate.hiding([S]):
        assert concealed(S, [S]) == gate.conceal(S) == "***"
    assert gate.conceal(S) == S


def test_a_storage_error_hides_short_credentials_and_passwords_in_urls(tmp_path):
    store = Store(str(tmp_path), {"password": "no"})
    assert store._cause("no is not\nftp://me:pw@host/a") == "*** is not ftp://***@host/a"


def test_all_that_holds_text_passes_the_gate():
    metrics = {"test/loss": 1.5, RANDOM: 2, "nested": {"samples": [f"a {S}"]}}
    expected = {"test/loss": 1.5, "***": 2, "nested": {"samples": ["a ***"]}}
    sent = pickle.dumps(Error("E", S, rank=1, traceback=f"at {S}", bases=("A", "B")))
    with gate.hiding([S, RANDOM, "test"]):
        assert Point(1, 0, 0, 1, metrics).metrics == expected
        assert Commit(step=1, attempt=1, url="s3://test/a", metrics=metrics).metrics == expected
        assert Line(1, 0, 0, f"a {S}").text == "a ***"
        assert pickle.loads(sent) == Error("E", "***", rank=1, traceback="at ***", bases=("A", "B"))


def test_no_part_of_a_secret_is_left_where_a_long_message_is_cut():
    error = Error.of(ValueError(f"{'a ' * 995}{RANDOM}{' b' * 5000}"))
    assert "[... cut ...]" in error.message
    assert "FAKE" not in error.message


SECRET_FIELDS = [
    *({"env": {name: S}} for name in ("HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "ACME_KEY")),
    {"env": {"https_proxy": f"http://me:{S}@proxy:80", "HTTPS_PROXY": f"http://me:{S}2@proxy:80"}},
    *({"config": {name: S}} for name in ("api_key", "apiKey", "hf_token", "token", "acme_token")),
    {"config": {"db": {"password": S, "replica": f"postgres://me:{S}@a@host/db"}}},
    {"config": {"acme_key": RANDOM, "key": RANDOM, "credentials": {"one": S}, "api_keys": [S]}},
    {"config": {"data": [f"https://host/a.csv?version=2&token={S}&x=1"]}},
    {"config": {"headers": {"Authorization": f"Bearer {S}"}}},
    {"config": {"a": {"b_token": S}, "a_b": {"token": f"{S}2"}}},
    {"args": ["--lr", "1", "--token", S, "--token", f"{S}2", "data"]},
    {"args": [f"--hub-token={S} &;", f"+hub.api_key={S}"]},
    {"args": ["-c", f"HF_TOKEN={S} python a.py --password '{S} b' --lr 1"]},
    {"args": ["--header", f"Authorization: Bearer {S}", json.dumps({"a": 1, "api_key": S})]},
    {"args": ["--hub", f"hf_{RANDOM}"], "env": {"OPENAI_API_KEY_2": f"sk-{RANDOM}"}},
    {"restart_args": ["--resume", "--token", S]},
    {"pip": [f"--index-url https://me:{S}@host/simple", f"git+https://{RANDOM}@host/a.git"]},
    {"sweep": {"metric": "m", "space": {"args": {"grid": [["--token", S], ["--token", RANDOM]]}}}},
]


@pytest.mark.parametrize("fields", SECRET_FIELDS, ids=json.dumps)
def test_a_secret_is_not_recorded_and_comes_back_whole(fields):
    job = parse_job({"entrypoint": "train.py", **fields})
    recorded = parse_job(json.loads(job.model_dump_json()))

    assert "FAKE" not in job.model_dump_json() + repr(job) + str(job)
    assert recorded == job.without_secrets()
    assert recorded.model_dump_json() == job.model_dump_json()
    assert recorded.lacking_secrets.keys() == job.written_secrets.keys()
    assert recorded.with_secrets(job.written_secrets) == job


HARMLESS = {
    "eos_token": "<|endoftext|>",
    "pad_token": "padding_0",
    "think_token": "<think>",
    "bos_token": "s",
    "mask_token": "[MASK]",
    "answer_token": "therefore",
    "token": "<s>",
    "max_tokens": 512,
    "max_new_tokens": "512",
    "tokens": "a,b",
    "eos_token_id": 2,
    "tokenizer": "gpt2",
    "tokenizer_name": "meta/Llama-3",
    "tokens_per_step": "4k",
    "sort_key": "length",
    "key": "input_ids",
    "column_key": "validation_accuracy_top1",
    "state_key": "modelStateDictEma",
    "layer_key": "encoder.layer1a.weight",
    "s3_key": "data/2024a/trainSet.parquet",
    "monitor_key": "val/loss",
    "keys": "a,b",
    "use_auth_token": "True",
    "token_file": "/run/token",
    "secret_dim": "64",
    "auth": "basic",
    "credentials": "/etc/key.json",
    "api_key": "${oc.env:KEY}",
    "password": "",
    "monkey": "a",
    "instance_token": "sks_person",
    "lang_token": "eng_Latn",
    "prefix_token": "summarize:",
    "model_key": "llama3_8b_4bit_r16a32",
    "customer_key": "customer_id",
    "image": "docker://pytorch:2.4@sha256:0123abcd",
    "forward_pass": "fused",
    "url": "https://me@host:8080/a?page=2",
    "repo": "ssh://git@host/a",
}


@pytest.mark.parametrize(
    "fields",
    [
        {"config": HARMLESS},
        {"args": [word for key, value in HARMLESS.items() for word in (f"--{key}", str(value))]},
        {"args": [f"{key}={value}" for key, value in HARMLESS.items()]},
        {"args": ["--token", "--verbose"]},
        {"env": {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}},
        {"env": {"PWD": "/home/me", "MAX_TOKENS": "4096", "EOS_TOKEN": "end", "SORT_KEY": "size"}},
        *({"storage_options": {"token": way}} for way in ("cloud", "anon", "/etc/key.json")),
        {"storage_options": {"s3_additional_kwargs": {"SSEKMSKeyId": "alias/runs"}}},
    ],
)
def test_what_is_no_secret_is_recorded_as_it_is(fields):
    job = parse_job({"entrypoint": "train.py", **fields})
    assert job.model_dump(mode="json", include=set(fields)) == fields
    assert job.written_secrets == job.lacking_secrets == {}


def test_a_listed_secret_is_recorded_by_its_name_wherever_the_job_holds_it(monkeypatch):
    monkeypatch.setenv("HUB", S)
    config = {"odd": f"a {S}", "own": "${HOME}"}
    job = parse_job({"entrypoint": "a.py:f", "secrets": ["HUB"], "config": config})
    recorded = job.without_secrets()
    assert recorded.config == {"odd": "a ${HUB}", "own": "${HOME}"}
    assert recorded.with_secrets({"HUB": S, "HOME": "/"}) == job


def test_only_the_secret_is_taken_out_of_a_shell_s_command():
    job = parse_job({"entrypoint": "a.py", "args": ["-c", f"HF_TOKEN={S} python a.py --lr 1"]})
    assert job.written_secrets == {"RELIGHT_SECRET_A_ARGS_HF_TOKEN": S}


def test_a_header_s_token_is_hidden_without_its_scheme_too():
    assert concealed(f"bad token {S}", [f"Bearer {S}"]) == "bad token ***"


def test_two_jobs_never_read_one_variable():
    jobs = [load_job(f"{name}.py:f", [f"config.api_key={S}"]) for name in ("one", "two")]
    assert [[*job.written_secrets] for job in jobs] == [
        ["RELIGHT_SECRET_ONE_CONFIG_API_KEY"],
        ["RELIGHT_SECRET_TWO_CONFIG_API_KEY"],
    ]


def test_a_name_in_another_script_gives_a_variable_of_its_own():
    jobs = [load_job("a.py:f", [f"name={name}", f"config.api_key={S}"]) for name in "甲乙"]
    [one], [two] = (job.written_secrets for job in jobs)
    assert one != two and (one + two).isascii()


def test_an_override_supplies_a_secret_and_is_no_change_to_the_job():
    recorded = load_job("a.py:f", [f"config.api_key={S}"]).model_dump(mode="json")
    job = changed(recorded, ["config.api_key=renewed"])
    assert (job.config, job.lacking_secrets) == ({"api_key": "renewed"}, {})
    assert job.model_dump(mode="json") == recorded


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        ({"s3_additional_kwargs": {"SSECustomerKey": S}}, "RELIGHT_STORAGE_SSECUSTOMERKEY"),
        ({"proxies": {"https": f"http://me:{S}@proxy"}}, "RELIGHT_STORAGE_HTTPS_PASSWORD"),
    ],
)
def test_a_storage_secret_that_nothing_can_replace_is_asked_for(options, variable, monkeypatch):
    job = parse_job({"entrypoint": "a.py:f", "storage_options": options})
    recorded = job.model_dump(mode="json")["storage_options"]
    assert "FAKE" not in str(recorded)
    with pytest.raises(JobError, match=f"{variable}}}, which is not set. Export it"):
        credentials.reveal(recorded)
    monkeypatch.setenv(variable, S)
    assert credentials.reveal(recorded) == options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_is_known_to_hold_a_secret(encoding):
    def holds(rest):
        return is_job_with_secrets(f"entrypoint: a.py:f\n{rest}".encode(encoding))

    assert holds(f"env: {{HF_TOKEN: {S}}}")
    assert holds(f"storage_options: {{secret: {S}}}")
    assert not holds("config: {eos_token: end, worst: .nan}")
    assert not holds("config: {")


def test_a_variable_that_names_a_split_is_no_secret():
    assert load_job("a.py:f", ["env.SPLIT_KEY=validation"]).written_secrets == {}


def test_a_server_is_started_with_no_job_s_secrets():
    env = {"PATH": "/bin", "RELIGHT_STORAGE": "runs", "RELIGHT_STORAGE_KEY": S}
    env |= load_job("a.py:f", [f"env.HF_TOKEN={S}"]).written_secrets
    env |= {credentials.LISTED: "DB_LOGIN OTHER", "DB_LOGIN": S}
    assert credentials.without_supplied(env) == {"PATH": "/bin", "RELIGHT_STORAGE": "runs"}

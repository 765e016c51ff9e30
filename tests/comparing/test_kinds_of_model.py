"""Each kind of published model, built tiny from a config. Expected layers come from running the
model on one example at a time, with a hook."""

import json
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from cases import assert_close, default_layers, examples_in, patches
from PIL import Image
from typer.testing import CliRunner

from jdsim import capture, io, models
from jdsim.cli.app import app

torch = pytest.importorskip("torch")
timm, hf, peft, soundfile = map(pytest.importorskip, ["timm", "transformers", "peft", "soundfile"])

from safetensors.torch import save_file  # noqa: E402

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16}
TEXT = SMALL | {"vocab_size": 30}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 30}
IDS = [
    np.random.default_rng(i).integers(2, 30, size).tolist()
    for i, size in enumerate([12, 3, 11, 12, 5, 2, 11])
]
LINES = [" ".join(f"w{word}" for word in row) for row in IDS]
PHOTOS = patches(5, 32).reshape(5, 32, 32, 3).astype(np.uint8)
PIXELS = torch.tensor(PHOTOS).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(folder, model, processor=None):
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(30)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (processor or hf.PreTrainedTokenizerFast(tokenizer_object=words)).save_pretrained(folder)
    return model.eval()


def square():
    return hf.ViTImageProcessor(size={"height": 32, "width": 32})


def without_parts(layers):
    """A block that returns a tuple gives `name:0`, in some versions of transformers."""
    return {name.partition(":")[0]: layer for name, layer in layers.items()}


def run(folder, data, batch_size=3, **options):
    """The layers that `jdsim capture` writes. Its errors and warnings are raised again."""
    scratch = Path(tempfile.mkdtemp(dir=folder.parent))
    if isinstance(data, Path):
        path = data
    elif isinstance(data[0], str):
        (path := scratch / "lines.txt").write_text("\n".join(data))
    else:
        (path := scratch / "photos").mkdir()
        for i, photo in enumerate(data):
            Image.fromarray(np.asarray(photo)).save(path / f"{i}.png")
    line = ["capture", folder, "--data", path, "--out", scratch / "out", "--no-standardize"]
    for name, value in (options | {"batch_size": batch_size}).items():
        line += [f"--{name.replace('_', '-')}", *np.ravel(value)]
    result = CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)
    if result.exit_code:
        raise ValueError(result.stderr)
    for warning in result.stderr.split("jdsim: warning: ")[1:]:
        warnings.warn(warning, stacklevel=1)
    return without_parts(io.load(scratch / "out"))


def output_of(model, name, *args, **kwargs):
    found = []
    with model.get_submodule(name).register_forward_hook(lambda *call: found.append(call[2])):
        model(*args, **kwargs)
    return (found[0] if torch.is_tensor(found[0]) else found[0][0]).numpy()


def gemma3():
    text = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
    config = hf.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    return hf.Gemma3Model(config)


@pytest.mark.parametrize(
    ("build", "tower", "block"),
    [
        (lambda: hf.FNetModel(hf.FNetConfig(**TEXT)), "", "encoder.layer.1"),
        (
            lambda: hf.ConvBertModel(hf.ConvBertConfig(**TEXT, initializer_range=0.3)),
            *("", "encoder.layer.1"),
        ),
        (lambda: hf.BloomModel(hf.BloomConfig(vocab_size=30, hidden_size=16, n_head=2)), "", "h.1"),
        (
            lambda: hf.XLNetModel(hf.XLNetConfig(vocab_size=30, d_model=16, n_layer=2, n_head=2)),
            *("", "layer.1"),
        ),
        (
            lambda: hf.LongformerModel(hf.LongformerConfig(**TEXT, attention_window=8)),
            *("", "encoder.layer.1"),
        ),
        (lambda: hf.T5EncoderModel(hf.T5Config(**T5)), "encoder", "block.1"),
        (gemma3, "language_model", "layers.1"),
    ],
    ids=["FNet", "ConvBERT", "BLOOM", "XLNet", "Longformer", "T5's encoder", "Gemma 3"],
)
def test_text_has_the_features_of_each_line_alone(tmp_path, build, tower, block):
    model = saved(tmp_path, build()).get_submodule(tower)
    alone = [output_of(model, block, torch.tensor([r])).reshape(-1, 16)[: len(r)] for r in IDS]
    layers = run(tmp_path, LINES)
    assert list(layers) == [block[:-1] + "0", block]
    is_causal = isinstance(model, hf.BloomModel | hf.Gemma3TextModel)
    assert_close(layers[block], [tokens[is_causal:].mean(0) for tokens in alone], 1e-5)
    layers = run(tmp_path, LINES, pool="none")
    assert len(layers) == 2
    assert_close(layers[block], [np.pad(a, ((0, 12 - len(a)), (0, 0))) for a in alone], 1e-5)


def test_both_stacks_and_little_padding(tmp_path):
    model = saved(tmp_path, hf.T5Model(hf.T5Config(**T5)))
    seen = set()

    def note(module, args):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 30:
            seen.add(args[0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        layers = run(tmp_path, LINES, batch_size=32, pool="words")
    assert list(layers) == [f"{s}coder.block.{i}" for s in ("en", "de") for i in (0, 1)]
    for name, layer in layers.items():
        calls = ((torch.tensor([row]), None, torch.tensor([[0, *row[:-1]]])) for row in IDS)
        assert_close(layer, np.concatenate([output_of(model, name, *c)[0] for c in calls]), 1e-5)
    assert layer.groups.tolist() == [i for i, row in enumerate(IDS) for _ in row]
    # Lines of like length share a batch, so the four long ones run without the short ones.
    assert max(seen) == (4, 12)
    assert list(run(tmp_path, LINES, layers="block.0")) == ["block.0"]


def test_a_masking_model_sees_every_patch(tmp_path):
    model = saved(tmp_path, hf.ViTMAEModel(hf.ViTMAEConfig(**VISION)), square())
    layers = run(tmp_path, PHOTOS, pool="patches")
    block = list(layers)[-1]
    with pytest.raises(ValueError, match="gives other values"):
        capture(model, PIXELS, layers=block, pool="mean")
    model.config.mask_ratio = 0.0
    assert_close(layers[block], output_of(model, block, PIXELS)[:, 1:].mean(1), 1e-5)


def test_towers_of_images(tmp_path):
    model = saved(tmp_path, gemma3(), square()).vision_tower
    block, layer = run(tmp_path, list(map(Image.fromarray, PHOTOS))).popitem()
    assert_close(layer, output_of(model, block, PIXELS).mean(1), 1e-5)
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION)).eval()
    wanted = output_of(clip.vision_model, "encoder.layers.1", PIXELS)[:, 1:].mean(1)
    for given in (PIXELS, {"pixel_values": PIXELS}):
        (layer,) = capture(clip, given, layers="*.layers.1", pool="patches").values()
        assert_close(layer, wanted, 1e-5)


def test_images_of_their_own_shapes(tmp_path):
    photos = list(map(Image.fromarray, [PHOTOS[0], PHOTOS[1][:8], PHOTOS[2][:, :16]]))
    naflex = hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=15)
    vision = SMALL | {"patch_size": 8, "num_patches": 16}
    model = saved(tmp_path, hf.Siglip2VisionModel(hf.Siglip2VisionConfig(**vision)), naflex)
    block, layer = run(tmp_path, photos).popitem()
    for photo, row in zip(photos, layer, strict=True):
        one = naflex(photo, return_tensors="pt")
        tokens = output_of(model, block, **one)[0, : one["spatial_shapes"].prod()]
        assert_close(row, tokens.mean(0), 1e-5)


def test_packed_patches(tmp_path):
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4}
    model = hf.Qwen2VLModel(hf.Qwen2VLConfig(text_config=TEXT, vision_config=vision))
    processor = hf.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    model = saved(tmp_path, model, processor).visual
    photos = [Image.fromarray(a) for a in (PHOTOS[0][:16], PHOTOS[1][:16], PHOTOS[2][:8, :24])]
    each = [processor(photo, return_tensors="pt").values() for photo in photos]
    packed = processor(photos, return_tensors="pt").values()
    for name in ("blocks.1", "merger"):
        alone = [output_of(model, name, *one) for one in each]
        means = [tokens.mean(0) for tokens in alone]
        assert_close(capture(model, *packed, layers=name, pool="mean")[name], means, 1e-5)
        rows = capture(model, *packed, layers=name, pool="tokens", batch_size=2)[name]
        assert_close(rows, np.concatenate(alone), 1e-5)
        assert_close(run(tmp_path, photos, layers=name)[name], means, 1e-5)


def test_image_size_and_a_common_view(tmp_path):
    config = hf.Dinov2WithRegistersConfig(**VISION, num_register_tokens=4)
    crop = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    processor = hf.BitImageProcessor(**crop, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    model = saved(tmp_path / "dino", hf.Dinov2WithRegistersModel(config), processor)
    block, cells = run(tmp_path / "dino", PHOTOS, pool="positions", grid=(4, 4)).popitem()
    assert_close(cells, output_of(model, block, PIXELS)[:, 5:].reshape(80, 16), 1e-5)
    assert run(tmp_path / "dino", PHOTOS, pool="none", image_size=16)[block].shape == (5, 9, 16)

    vit = timm.create_model("test_vit")
    save_file(vit.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": vit.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert run(tmp_path, PHOTOS, pool="none", image_size=32)["blocks.0"].shape == (5, 5, 64)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.EfficientNetModel(
            hf.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128)
        ),
        lambda: hf.MobileViTModel(hf.MobileViTConfig(hidden_sizes=[8] * 3)),
    ],
    ids=["EfficientNet", "MobileViT"],
)
def test_untrained_copies_keep_the_examples_apart(build):
    copy = models.untrained(build().eval(), jax.random.key(0))
    layers = capture(copy, PIXELS, layers="encoder.*", pool="mean")
    assert min(layer.std(0).mean() for layer in layers.values()) > 1e-6


@pytest.mark.parametrize(
    ("architecture", "side", "first", "last", "count"),
    [
        ("resnet50", 32, "layer1.0", "layer4.2", 16),
        ("convnext_atto", 32, "stages.0.blocks.0", "stages.3.blocks.1", 12),
        ("vit_tiny_patch16_224", 32, "blocks.0", "blocks.11", 12),
        ("swin_tiny_patch4_window7_224", 32, "layers.0.blocks.0", "layers.3.blocks.1", 12),
        ("densenet121", 32, "features.denseblock1", "features.denseblock4", 7),
        # These have no repeated blocks, so the stages that timm names stand in.
        ("regnetx_002", 32, "stem", "s4", 5),
        ("dla34", 32, "level0", "level5", 6),
        ("inception_v3", 75, "Conv2d_2b_3x3", "Mixed_7c", 5),
        ("vgg11", 32, "features.1", "features.20", 6),
    ],
)
def test_the_default_layers_of_timms_models(architecture, side, first, last, count):
    model = timm.create_model(architecture, **{"img_size": side} if "224" in architecture else {})
    layers = default_layers(model, torch.randn(10, 3, side, side))
    assert (layers[0], layers[-1], len(layers)) == (first, last, count)


def tone(seconds, rate, pitch):
    time = np.arange(round(seconds * rate)) / rate
    return np.float32(0.5 * np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * time / seconds))


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    kinds = [(0.2, 44_100, "wav"), (0.5, 8_000, "flac"), (0.2, 16_000, "WAV")]
    for i, (seconds, rate, suffix) in enumerate(kinds):
        stereo = np.outer(tone(seconds, rate, 200 + 100 * i), [0.5, 1.5])
        soundfile.write(tmp_path / f"clips/{i}.{suffix}", stereo, rate)
    return tmp_path / "clips"


def waves_in(clips):
    """As `compare` decodes them. It takes no fewer than ten."""
    paths = sorted(clips.iterdir())
    return examples_in(paths * 4)[: len(paths)]


def test_sounds_are_resampled(clips):
    for i, (wave, seconds) in enumerate(zip(waves_in(clips), [0.2, 0.5, 0.2], strict=True)):
        assert_close(wave, tone(seconds, 16_000, 200 + 100 * i), 2e-3)
    soundfile.write(clips / "3.wav", np.zeros(31_000), 1_000)
    with pytest.warns(UserWarning, match="4 sounds are cut"):
        assert len(waves_in(clips)[3]) == 30 * 16_000
    (clips / "4.wav").write_bytes(b"RIFF")
    with pytest.raises(ValueError, match=r"sound .*4\.wav"):
        waves_in(clips)


@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert"])
def test_waveform_models(tmp_path, clips, family):
    sizes = {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    config = getattr(hf, f"{family}Config")(**SMALL, **sizes)
    extractor = hf.Wav2Vec2FeatureExtractor()
    model = saved(tmp_path, getattr(hf, f"{family}Model")(config), extractor)
    waves = waves_in(clips)
    calls = (extractor(wave, sampling_rate=16_000, return_tensors="pt") for wave in waves)
    wanted = [output_of(model, "encoder.layers.1", **call)[0].mean(0) for call in calls]
    assert_close(run(tmp_path, clips)["encoder.layers.1"], wanted, 1e-5)
    with pytest.raises(ValueError, match="takes sound, but the data is text"):
        run(tmp_path, LINES)


def test_whisper_leaves_out_its_padding(tmp_path, clips):
    sizes = {f"{s}coder_{n}": 2 for s in ("en", "de") for n in ("layers", "attention_heads")}
    config = hf.WhisperConfig(d_model=16, max_source_positions=50, **sizes)
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    model = saved(tmp_path, hf.WhisperModel(config), extractor)
    waves = waves_in(clips)
    made = extractor(waves, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
    frames = output_of(model.encoder, "layers.1", made["input_features"])
    wanted = [one[:count].mean(0) for one, count in zip(frames, [10, 25, 10], strict=True)]
    with pytest.warns(UserWarning, match="only the encoder"):
        assert_close(run(tmp_path, clips)["layers.1"], wanted, 1e-5)
    options = {"layers": "*.layers.1", "pool": "mean", "pool_mask": made["attention_mask"]}
    with pytest.warns(UserWarning, match="only its encoder"):
        assert_close(capture(model, made, **options)["encoder.layers.1"], wanted, 1e-5)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no tokenizer"):
        run(tmp_path, LINES)


def test_siglip_reads_texts_of_the_length_that_it_was_trained_on(tmp_path):
    sizes = TEXT | {"max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.SiglipConfig(text_config=sizes, vision_config=VISION)
    model = saved(tmp_path, hf.SiglipModel(config)).text_model
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path, pad_token="w1")
    tokenizer.save_pretrained(tmp_path)
    made = tokenizer(LINES, padding="max_length", max_length=32, return_tensors="pt")
    tokens, lengths = (
        output_of(model, "encoder.layers.1", made["input_ids"]),
        map(len, tokenizer(LINES)["input_ids"]),
    )
    wanted = [one[:length].mean(0) for one, length in zip(tokens, lengths, strict=True)]
    assert_close(run(tmp_path, LINES)["encoder.layers.1"], wanted, 1e-5)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_sound_that_is_longer_than_the_model_hears_is_reported(tmp_path, clips):
    model = hf.ASTModel(hf.ASTConfig(**SMALL, max_length=32, num_mel_bins=32))
    saved(tmp_path, model, hf.ASTFeatureExtractor(max_length=32, num_mel_bins=32))
    with pytest.warns(UserWarning, match=r"1 sounds are cut to their first 0\.335 seconds"):
        assert len(run(tmp_path, clips)) == 2


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_a_column_of_paths_to_compressed_sounds(tmp_path, suffix):
    soundfile.write(tmp_path / f"a.{suffix}", tone(0.5, 16_000, 300), 16_000)
    (tmp_path / "a.csv").write_text("file_name,size\n" + f"a.{suffix},1\n" * 10)
    assert_close(examples_in(tmp_path / "a.csv")[0], tone(0.5, 16_000, 300), 0.05)


def test_a_long_sound_for_clap_is_its_start_each_time(tmp_path):
    audio = {"depths": [1, 1], "num_attention_heads": [1, 1], "patch_embeds_hidden_size": 8}
    config = hf.ClapConfig(text_config=TEXT, audio_config=audio | {"hidden_size": 16})
    extractor = hf.ClapFeatureExtractor(truncation="rand_trunc")
    saved(tmp_path / "clap", hf.ClapModel(config), extractor)
    for name, seconds in {"long": 14, "start": 10}.items():
        (tmp_path / name).mkdir()
        for i in range(2):
            wave = tone(14, 48_000, 300 * (1 + i))[: seconds * 48_000]
            soundfile.write(tmp_path / f"{name}/{i}.wav", wave, 48_000, "FLOAT")
    with pytest.warns(UserWarning, match="2 sounds are cut to their first 10 seconds"):
        layers = run(tmp_path / "clap", tmp_path / "long")
    for name, layer in run(tmp_path / "clap", tmp_path / "start").items():
        assert_close(layers[name], layer, 1e-6)


def test_a_revision_on_the_hub(tmp_path):
    """The Hub's cache on disk, as it is once both revisions have been downloaded."""
    repository, wanted = tmp_path / "hub/models--lab--model", {}
    (repository / "refs").mkdir(parents=True)
    for digit, revision in enumerate(["main", "step5"]):
        (repository / "refs" / revision).write_text(commit := str(digit) * 40)
        model = saved(repository / "snapshots" / commit, hf.BertModel(hf.BertConfig(**TEXT)))
        outputs = (output_of(model, "encoder.layer.1", torch.tensor([ids])) for ids in IDS)
        wanted[revision] = [tokens[0].mean(0) for tokens in outputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.chdir(tmp_path)
        (tmp_path / "lab").mkdir()
        for name, revision in {"lab/model": "main", "lab/model@step5": "step5"}.items():
            assert_close(run(Path(name), LINES)["encoder.layer.1"], wanted[revision], 1e-5)


def test_an_adapters_folder_as_a_model_and_as_a_checkpoint(tmp_path):
    saved(tmp_path / "base", hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)))
    base, trained = (hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in "ab")
    tuned = peft.get_peft_model(
        trained, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path / "step5")
    wanted = [
        output_of(trained.model, "layers.1", torch.tensor([ids]))[0][1:].mean(0) for ids in IDS
    ]
    assert_close(run(tmp_path / "step5", LINES)["layers.1"], wanted, 1e-5)
    ids = torch.tensor(IDS[:1])
    assert abs(base(ids).logits - tuned(ids).logits).max() > 1e-3
    assert_close(
        models.checkpoints(base, tmp_path / "step*")[5](ids).logits, tuned(ids).logits, 1e-5
    )

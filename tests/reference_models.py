"""ResNet and BERT in float64 NumPy, which draw their tensors, in PyTorch's names, as they run."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, softmax


class Tensors(dict):
    def draw(self, name, *shape, low=-1):
        values = np.random.default_rng(len(self)).uniform(low, 1, shape)
        return self.setdefault(name, (values / np.prod(shape[1:]) ** 0.5).astype(np.float32))

    def linear(self, name, x, outputs):
        weight = self.draw(f"{name}.weight", outputs, x.shape[-1])
        return x @ weight.T + self.draw(f"{name}.bias", outputs)

    def rescale(self, name, x):
        scale = self.draw(f"{name}.weight", x.shape[-1], low=0.5)
        return x * scale + self.draw(f"{name}.bias", x.shape[-1])


def windows(x, size, stride, fill=0):
    padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def resnet(images, depth, width=2):
    tensors = Tensors()

    def convolve(x, conv, norm, outputs, size, stride):
        kernel = tensors.draw(f"{conv}.weight", outputs, x.shape[-1], size, size)
        h = np.einsum("nhwcij,ocij->nhwo", windows(x, size, stride), kernel)
        mean = tensors.draw(f"{norm}.running_mean", outputs)
        variance = tensors.draw(f"{norm}.running_var", outputs, low=0.2)
        return tensors.rescale(norm, (h - mean) / np.sqrt(variance + 1e-5))

    layers = {"stem": convolve(images.astype(np.float64), "conv1", "bn1", width, 7, 2)}
    x = windows(layers["stem"].clip(0), 3, 2, -np.inf).max((-1, -2))
    for stage, count in enumerate({18: [2, 2, 2, 2], 50: [3, 4, 6, 3]}[depth]):
        for place in range(count):
            at, inner, h = f"layer{stage + 1}.{place}", width << stage, x
            stride = 2 if stage and not place else 1
            plan = {
                18: [(inner, 3, stride), (inner, 3, 1)],
                50: [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)],
            }[depth]
            for i, step in enumerate(plan, 1):
                h = convolve(h.clip(0), f"{at}.conv{i}", f"{at}.bn{i}", *step)
            if h.shape != x.shape:
                x = convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", h.shape[-1], 1, stride)
            x = layers[f"block{len(layers)}"] = (x + h).clip(0)
    layers["head"] = tensors.linear("fc", x.mean((1, 2)), 5)
    return layers, tensors


def bert(ids, config, prefix):
    """One sentence, without padding."""
    tensors, width = Tensors(), config["hidden_size"]

    def norm(name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return tensors.rescale(f"{name}.LayerNorm", (x - x.mean(-1, keepdims=True)) / spread)

    def table(name, rows):
        drawn = tensors.draw(f"{prefix}embeddings.{name}_embeddings.weight", config[rows], width)
        return drawn.astype(np.float64)

    first = 0 if config["model_type"] == "bert" else 2
    h = table("word", "vocab_size")[ids] + table("token_type", "type_vocab_size")[0]
    h += table("position", "max_position_embeddings")[first : first + len(ids)]
    layers = {"embeddings": (h := norm(f"{prefix}embeddings", h))}
    for i in range(config["num_hidden_layers"]):
        at, split = f"{prefix}encoder.layer.{i}", (len(ids), config["num_attention_heads"], -1)
        q, k, v = (
            tensors.linear(f"{at}.attention.self.{name}", h, width).reshape(split)
            for name in ("query", "key", "value")
        )
        weights = softmax(np.einsum("ahd,bhd->hab", q, k) / np.sqrt(q.shape[-1]), -1)
        mixed = np.einsum("hab,bhd->ahd", weights, v).reshape(h.shape)
        at_output = f"{at}.attention.output"
        h = norm(at_output, h + tensors.linear(f"{at_output}.dense", mixed, width))
        wide = tensors.linear(f"{at}.intermediate.dense", h, config["intermediate_size"])
        update = tensors.linear(f"{at}.output.dense", wide * (1 + erf(wide / 2**0.5)) / 2, width)
        h = layers[f"layer{i + 1}"] = norm(f"{at}.output", h + update)
    return layers, tensors

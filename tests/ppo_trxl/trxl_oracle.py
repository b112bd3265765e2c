"""The network as a float64 loop over (environment, layer, step, head, earlier step), with no cache, mask or batch.

Weights are a flat dict in the naming of the reference files, applied as x @ w + b.
"""

import numpy as np


def forward(weights, obs, first, *, num_heads, num_layers, window_mem, gating, activation):
    """obs [T, B, O] and first [T, B] -> log-probabilities [T, B, A] and values [T, B]."""
    w = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    act = {"relu": relu, "tanh": np.tanh}[activation]

    def linear(name, x):
        return x @ w[f"{name}.w"] + w.get(f"{name}.b", 0.0)

    def norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-6) * w[f"{name}.scale"] + w[f"{name}.b"]

    def join(name, x, y):
        if not gating:
            return x + y
        y = relu(y)
        r = sigmoid(y @ w[f"{name}.Wr"] + x @ w[f"{name}.Ur"])
        z = sigmoid(y @ w[f"{name}.Wz"] + x @ w[f"{name}.Uz"] - w[f"{name}.b"])
        return (1 - z) * x + z * np.tanh(y @ w[f"{name}.Wh"] + (r * x) @ w[f"{name}.Uh"])

    def block(at, seen):
        """`seen` holds the inputs of the visible steps, the present one first."""
        x, normed = seen[0], [norm(f"{at}.norm1", earlier) for earlier in seen]
        q, heads = linear(f"{at}.q", normed[0]), []
        for head in np.split(np.arange(len(q)), num_heads):
            scores = []
            for distance, n in enumerate(normed):
                angles = (distance + 1) * 10000.0 ** (-2 * np.arange(len(x) // 2) / len(x))
                r = linear(f"{at}.r", np.concatenate([np.sin(angles), np.cos(angles)]))
                content = (q + w[f"{at}.u_content"])[head] @ linear(f"{at}.k", n)[head]
                scores.append((content + (q + w[f"{at}.u_position"])[head] @ r[head]) / np.sqrt(len(head)))
            heads.append(softmax(np.array(scores)) @ [linear(f"{at}.v", n)[head] for n in normed])
        y = join(f"{at}.gate1", x, linear(f"{at}.o", np.concatenate(heads)))
        return join(f"{at}.gate2", y, linear(f"{at}.mlp2", gelu(linear(f"{at}.mlp1", norm(f"{at}.norm2", y)))))

    x = linear("enc", obs)
    for layer in range(num_layers):
        inputs = x.copy()
        for t, env in np.ndindex(first.shape):
            began = max(j for j in range(t + 1) if first[j, env])
            visible = range(t, max(began, t - window_mem) - 1, -1)
            x[t, env] = block(f"layer{layer}", [inputs[j, env] for j in visible])
    logits, value = (
        linear(f"{head}.2", act(linear(f"{head}.1", act(linear(f"{head}.0", x))))) for head in ("actor", "critic")
    )
    return np.log(softmax(logits)), value[..., 0]


def random_weights(rng, *, obs_size, width, qkv_width, num_layers, gating, actions=3):
    shapes = {"enc": (obs_size, width), "actor.2": (width, actions), "critic.2": (width, 1)}
    shapes |= {f"{head}.{i}": (width, width) for head in ("actor", "critic") for i in (0, 1)}
    others = {}
    for at in (f"layer{layer}" for layer in range(num_layers)):
        shapes |= {f"{at}.{name}": (width, qkv_width) for name in "qkv"}
        shapes |= {f"{at}.o": (qkv_width, width), f"{at}.mlp1": (width, width), f"{at}.mlp2": (width, width)}
        others |= {f"{at}.r.w": (width, qkv_width), f"{at}.u_content": (qkv_width,), f"{at}.u_position": (qkv_width,)}
        others |= {f"{at}.norm{i}.{part}": (width,) for i in (1, 2) for part in ("scale", "b")}
        for gate in (f"{at}.gate1", f"{at}.gate2") if gating else ():
            others |= {f"{gate}.{a}{b}": (width, width) for a in "WU" for b in "rzh"} | {f"{gate}.b": (width,)}
    for name, shape in shapes.items():
        others |= {f"{name}.w": shape, f"{name}.b": shape[1:]}
    scale = {name: shape[0] ** -0.5 if len(shape) == 2 else 0.7 for name, shape in others.items()}
    return {name: (scale[name] * rng.normal(size=shape)).astype(np.float32) for name, shape in others.items()}


def to_params(w, num_layers, gating):
    """The same weights as the script's parameter tree."""

    def dense(name):
        return {"kernel": w[f"{name}.w"], "bias": w[f"{name}.b"]}

    def gate(name):
        fused = {"w_rzh": ("Wr", "Wz", "Wh"), "u_rz": ("Ur", "Uz"), "u_h": ("Uh",)}
        kernels = {key: {"kernel": np.hstack([w[f"{name}.{part}"] for part in parts])} for key, parts in fused.items()}
        return {**kernels, "bias": w[f"{name}.b"]}

    params = {"encoder": dense("enc")}
    for head in ("actor", "critic"):
        params[head] = {name: dense(f"{head}.{i}") for i, name in enumerate(("hidden1", "hidden2", "output"))}
    for layer in range(num_layers):
        at = f"layer{layer}"
        params[f"blocks_{layer}"] = {
            **{name: dense(f"{at}.{name[0]}") for name in ("query", "key", "value", "output")},
            **{name: dense(f"{at}.{name}") for name in ("mlp1", "mlp2")},
            **{name: {"scale": w[f"{at}.{name}.scale"], "bias": w[f"{at}.{name}.b"]} for name in ("norm1", "norm2")},
            **{name: w[f"{at}.{name}"] for name in ("u_content", "u_position")},
            **{name: gate(f"{at}.{name}") for name in ("gate1", "gate2") if gating},
            "position": {"kernel": w[f"{at}.r.w"]},
        }
    return params


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    exp = np.exp(x - x.max(-1, keepdims=True))
    return exp / exp.sum(-1, keepdims=True)

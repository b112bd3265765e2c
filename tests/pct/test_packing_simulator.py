"""The simulator against the original's traces, a voxel grid and a linear programme, mostly in lopsided bins."""

import gzip
import itertools
import json

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from packing_helpers import DATA, Bin, Voxels

from envs.packing.episodes import PackingVectorEnv, play, utilisations
from envs.packing.geometry import ANY_WAY, UPRIGHT
from envs.packing.gym import PackingEnv
from envs.packing.heuristics import HEURISTICS, heuristic
from envs.packing.schemes import SCHEMES
from envs.packing.simulator import PackingRules
from envs.packing.streams import cargo, read_sequences, uniform_boxes
from extras.pct.planner.checker import InvalidPlan, check_bin

LOPSIDED = (7, 5, 9)
SEEDS = st.integers(0, 2**32)


def random_play(seed, bin_, turns, sides=4):
    """Yields each box, its density, its leaves and the one that is then taken."""
    rng = np.random.default_rng(seed)
    while True:
        size, density = rng.integers(1, sides + 1, 3).tolist(), 1 - rng.random()
        if not (leaves := bin_.leaves(size, turns, density)):
            return
        chosen = leaves[rng.integers(len(leaves))]
        yield size, density, leaves, chosen
        bin_.place(chosen, density=density)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_originals_traces(scheme):
    episodes = [
        e for e in json.loads(gzip.decompress((DATA / "traces.json.gz").read_bytes())) if e["scheme"] == scheme.upper()
    ]
    verdicts = differing = 0
    for episode in episodes:
        scale, free = 1000 if episode["domain"] == "continuous" else 1, episode["setting"] == 2
        room, turns = np.array(episode["bin"]) * scale, ANY_WAY if free else UPRIGHT
        rules = "none", "none" if free else "original"
        loose, strict = (Bin(room, max(1, scale // 10), scheme=scheme, stability=rule) for rule in rules)

        def whole(lengths, scale=scale):
            return tuple(round(x * scale) for x in lengths)

        for index, step in enumerate(episode["steps"]):
            size, density = whole(step["item"]), step.get("density", 1)
            theirs = {whole(row[:6]): row[6] for row in step["candidates"] if sum(whole(row[2:6:3])) <= room[2]}
            ours = set(loose.leaves(size, turns))
            if index == 0 and scheme in ("cp", "ep"):  # the original offers only two orientations in an empty bin
                ours = {leaf for leaf in ours if leaf[5] == size[2]}
            assert ours == theirs.keys()
            if "spaces" in step:
                assert sorted(map(tuple, loose.rows("spaces"))) == [whole(space[:5]) for space in step["spaces"]]
            legal = set(strict.leaves(size, turns, density))
            verdicts += len(theirs)
            differing += sum((leaf in legal) != verdict for leaf, verdict in theirs.items())
            if "chosen" in step:
                loose.place(whole(step["chosen"]))
                strict.place(whole(step["chosen"]), density=density)
        assert strict.bins.utilisation[0] == pytest.approx(episode["utilisation"], abs=1e-6)
    assert verdicts > 300 and differing <= verdicts / 2000


@given(SEEDS, st.booleans())
def test_leaves_spaces_and_tiles_agree_with_a_voxel_grid(seed, upright):
    bins, voxels = {scheme: Bin(LOPSIDED, scheme=scheme) for scheme in SCHEMES}, Voxels(LOPSIDED)
    turns, played = UPRIGHT if upright else ANY_WAY, Bin(LOPSIDED)
    for size, _, _, chosen in random_play(seed, played, turns):
        assert set(map(tuple, played.rows("spaces"))) == voxels.maximal_spaces()
        painted = np.zeros(LOPSIDED[:2], int)
        for x1, y1, z, x2, y2 in played.rows("tiles"):
            painted[x1:x2, y1:y2] += z + 100
        assert (painted == voxels.heights + 100).all()
        possible = voxels.placements(size, upright)
        for scheme, bin_ in bins.items():
            leaves = bin_.leaves(size, turns)
            assert len(set(leaves)) == len(leaves) and set(leaves) <= possible
            assert scheme != "fc" or set(leaves) == possible
            bin_.place(chosen)
        voxels.add(chosen)
    assert played.bins.utilisation[0] == pytest.approx(voxels.grid.mean())


@given(SEEDS)
def test_what_the_network_is_shown(seed):
    bin_, voxels, placed = Bin(LOPSIDED, hints=True, internal_holder=5), Voxels(LOPSIDED), []
    for size, density, leaves, chosen in random_play(seed, bin_, ANY_WAY):
        offer = bin_.offer(size, ANY_WAY, density)
        nodes = bin_.bins.nodes(offer, bin_.bins.leaves(offer))
        np.testing.assert_allclose(nodes.boxes, np.reshape(placed[-5:], (-1, 7)), rtol=1e-6)
        assert sorted((nodes.items[0, :3] * LOPSIDED).round()) == sorted(size)
        assert nodes.items[0, 3:] == pytest.approx([density, voxels.grid.mean(), 1 - voxels.heights.mean() / 9])
        x, y, z, a, b, c = chosen
        row, corners = nodes.leaves[leaves.index(chosen)], np.array([x, y, z, x + a, y + b, z + c]) / (LOPSIDED * 2)
        walled = np.pad(voxels.heights, 1, constant_values=99)
        rows, columns = walled[:, y + 1 : y + b + 1], walled[x + 1 : x + a + 1].T
        under, ring = rows[x + 1 : x + a + 1], np.concatenate([*rows[[x, x + a + 1]], *columns[[y, y + b + 1]]])
        play_x, play_y = (
            (line[start::-1].max(axis=1) > z).argmax() + (line[start + side + 1 :].max(axis=1) > z).argmax()
            for line, start, side in ((rows, x, a), (columns, y, b))
        )
        hints = [
            4 * ((z - under).sum() / 315) ** 0.5, (under == z).mean(), (ring - z).clip(0, c).mean() / c,
            1 if z + c == 9 else (ring == z + c).mean(), (play_x / 7) ** 0.5, (play_y / 5) ** 0.5,
        ]  # fmt: skip
        np.testing.assert_allclose(row, [*corners, *hints], rtol=1e-6)
        placed.append([*corners, density])
        voxels.add(chosen)


def outlook_by_brute_force(heights, ceiling):
    centres = [(2 * np.arange(10) + 1) * side // 20 for side in heights.shape]
    cells, columns = heights[np.ix_(*centres)] / ceiling, []
    for long, short in [(a, b) for a in range(2, 6) for b in range(2, a + 1)]:
        views = [np.lib.stride_tricks.sliding_window_view(turned, (long, short)) for turned in (cells, cells.T)]
        under = np.concatenate(views).reshape(-1, long, short)
        top = under.max((1, 2))
        x, y = np.ogrid[1 - long : long : 2, 1 - short : short : 2]  # from the footprint's centre
        carried = [((under == top[:, None, None]) & half).any((1, 2)) for half in (x <= 0, x >= 0, y <= 0, y >= 0)]
        stands = np.all(carried, axis=0) & (top < 1)
        gaps = top - under.mean((1, 2))
        columns.append((1 - top[stands].min(initial=1), gaps[stands].min(initial=1), stands.sum() / 200))
    return np.transpose(columns).ravel()


@given(SEEDS, st.sampled_from([LOPSIDED, (10, 10, 10), (13, 4, 6)]), st.booleans())
def test_the_outlook_of_every_leaf(seed, room, hints):
    bin_, voxels = Bin(room, hints=hints, outlook=True, leaf_holder=4), Voxels(room)
    for size, density, leaves, chosen in random_play(seed, bin_, ANY_WAY):
        offer = bin_.offer(size, ANY_WAY, density)
        rows = bin_.bins.nodes(offer, bin_.bins.leaves(offer)).leaves[:, 6 + 6 * hints :]
        for row, (x, y, z, a, b, c) in zip(rows, leaves, strict=True):
            heights = voxels.heights
            heights[x : x + a, y : y + b] = z + c
            expected = outlook_by_brute_force(heights, room[2])
            np.testing.assert_allclose([*row[:10], *row[10:] ** 2], expected, atol=1e-3)
        voxels.add(chosen)


def test_each_bin_of_a_batch_gets_its_own_outlook():
    boxes = uniform_boxes(2, np.array(LOPSIDED), 1, 4)
    envs, rng = PackingVectorEnv(3, PackingRules(outlook=True), boxes, seed=0), np.random.default_rng(0)
    for _ in range(12):
        envs.step(rng.integers(envs.observe().num_leaves))
    alone = [envs.bins.nodes(envs.offers.take(row), envs.leaves.take(row)).leaves for row in np.arange(3)[:, None]]
    np.testing.assert_array_equal(envs.observe().leaves, np.concatenate(alone))


@pytest.mark.parametrize("scheme", ["cp", "ep"])
def test_an_empty_bin_offers_every_orientation_at_the_origin(scheme):
    leaves = Bin(LOPSIDED, scheme=scheme).leaves((1, 2, 3), ANY_WAY)
    assert sorted(leaves) == [(0, 0, 0, *sides) for sides in itertools.permutations((1, 2, 3))]


def test_a_surplus_of_leaves_is_cut_down_uniformly():
    bin_ = Bin(LOPSIDED, scheme="fc", leaf_holder=7)
    drawn = [leaf for key in range(1000) for leaf in set(bin_.leaves((1, 1, 1), key=key))]
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(drawn) == 7000 and len(counts) == 35 and np.abs(counts - 200).max() < 50


@given(SEEDS, st.sampled_from(["conserving", "original", "support"]))
def test_stability_is_scale_free_and_listing_changes_nothing(seed, rule):
    small, large = Bin(LOPSIDED, stability=rule), Bin(np.array(LOPSIDED) * 100, stability=rule)
    for size, density, leaves, chosen in random_play(seed, small, UPRIGHT):
        before = [array.copy() for array in large.bins.contents]
        assert np.array_equal(large.leaves(np.array(size) * 100, UPRIGHT, density * 0.37), np.array(leaves) * 100)
        assert all(map(np.array_equal, before, large.bins.contents))
        large.place(np.array(chosen) * 100, density=density * 0.37)


@given(SEEDS)
def test_the_conserving_rule_balances_mass_and_moments_and_passes_the_linear_programme(seed):
    bin_ = Bin(LOPSIDED, stability="conserving", scheme="fc")
    steps = [(chosen, density) for _, density, _, chosen in random_play(seed, bin_, UPRIGHT, sides=3)]
    placements, density = map(np.array, zip(*steps, strict=True))
    masses, centres = density * placements[:, 3:].prod(axis=1), placements[:, :2] + placements[:, 3:5] / 2
    stacks, floor = bin_.rows("stacks"), placements[:, 2] == 0
    assert (stacks[:, 0] >= masses - 1e-9).all() and stacks[floor, 0].sum() == pytest.approx(masses.sum())
    assert stacks[floor, 1:].sum(axis=0) + stacks[floor, 0] @ centres[floor] == pytest.approx(masses @ centres)
    for count in (len(steps) // 2 + 1, len(steps)):
        check_bin(np.array(LOPSIDED), placements[:count], placements[:count, 3:], [UPRIGHT] * count, masses[:count])


PILLARS = [(0, 0, 0, 1, 2, 2), (4, 0, 0, 1, 2, 2)]
PLANK = [(2, 0, 0, 1, 2, 1), (0, 0, 1, 5, 2, 1)]


@pytest.mark.parametrize(
    ("placed", "candidate", "stands"),
    [
        ([(0, 0, 0, 2, 2, 1)], (1, 0, 1, 2, 2, 1), False),  # its centre is exactly over the edge
        ([(0, 0, 0, 2, 2, 1)], (0, 0, 1, 3, 2, 1), True),
        (PILLARS, (0, 0, 2, 5, 2, 1), True),  # a bridge
        (PLANK, (4, 0, 2, 1, 2, 4), False),  # well carried itself, but it tips the plank
        (PLANK, (2, 0, 2, 1, 2, 4), True),
    ],
)
@pytest.mark.parametrize("rule", ["conserving", "original"])
def test_stability_by_hand(placed, candidate, stands, rule):
    bin_ = Bin(LOPSIDED, stability=rule, scheme="fc").place(*placed)
    assert (candidate in bin_.leaves(candidate[3:])) == stands
    if not stands:
        with pytest.raises(ValueError, match="illegal"):
            bin_.place(candidate)


def test_the_support_rule_counts_carried_area():
    for share, stands in [(0.4, True), (0.41, False)]:
        bin_ = Bin(LOPSIDED, stability="support", min_support=share, scheme="fc").place(*PILLARS)
        assert ((0, 0, 2, 5, 2, 1) in bin_.leaves((5, 2, 1))) == stands


def test_the_two_states_in_which_the_original_misbehaves():
    legs, refused = json.loads((DATA / "stability_cases.json").read_text())
    for rule, load in [("original", legs["upstream_load_per_support"]), ("conserving", legs["right_load_per_support"])]:
        bin_ = Bin(legs["bin"], stability=rule).place(*legs["placed"], legs["candidate"])
        assert bin_.rows("stacks")[:4, 0] - 1 == pytest.approx([load] * 4)
    bin_ = Bin(refused["bin"], stability="original", scheme="fc").place(*refused["placed"])
    assert tuple(refused["candidate"]) not in bin_.leaves(refused["candidate"][3:])


@pytest.mark.parametrize(
    ("last", "size", "fault"),
    [
        ((4, 0, 2, 1, 2, 4), (1, 2, 4), "equilibrium"),
        ((2, 0, 3, 1, 2, 4), (1, 2, 4), "floats"),
        ((2, 0, 1, 1, 2, 4), (1, 2, 4), "overlaps"),
        ((0, 0, 0, 1, 1, 1), (1, 1, 1), "lies under"),
        ((6, 0, 0, 2, 1, 4), (1, 2, 4), "sticks out"),
        ((2, 0, 2, 1, 2, 4), (1, 4, 2), "wrongly turned"),
        ((2, 0, 2, 1, 2, 4), (1, 3, 4), "resized"),
    ],
)
def test_the_checker_finds_each_fault(last, size, fault):
    placements = np.array([*PLANK, last])
    with pytest.raises(InvalidPlan, match=fault):
        sizes = np.array([*placements[:2, 3:], size])
        check_bin(np.array(LOPSIDED), placements, sizes, [UPRIGHT] * 3, sizes.prod(axis=1))


def test_returns_are_ten_times_utilisation_and_a_bin_holds_any_number_of_boxes():
    envs, rng = (
        PackingVectorEnv(3, PackingRules(), uniform_boxes(2, np.array(LOPSIDED), 1, 1), 0),
        np.random.default_rng(0),
    )
    returns = 0
    for step in range(315):
        reward, ended, results = envs.step(rng.integers(envs.leaves.counts))
        returns += reward
        assert ended.all() == ended.any() == (step == 314)
    assert returns == pytest.approx([10] * 3) and results.tolist() == [[1, 315]] * 3
    assert not envs.bins.num_boxes.any()


@pytest.mark.parametrize(
    ("setting", "name"),
    [(2, "RANDOM"), (2, "OnlineBPH"), (2, "BR"), (1, "OnlineBPH"), (1, "BR"), (3, "OnlineBPH")],
)
def test_heuristics_score_as_the_originals_do(setting, name):
    """The original's other four overlook candidates or misjudge them, so those are held to their definitions below."""
    theirs = json.loads((DATA / "heuristics.json").read_text())[f"discrete/{setting}/{name}"]["utilisation"]
    streams = read_sequences(DATA / "sequences_discrete.npz", setting, None)[: len(theirs)]
    rules = PackingRules(stability="none" if setting == 2 else "original")
    difference = utilisations(streams, play(streams, rules, heuristic(name.lower()))) - theirs
    assert abs(difference.mean()) < 3 * difference.std() / len(theirs) ** 0.5 + 0.005


def largest_free_rectangles(heights):
    voxels = Voxels(LOPSIDED)
    voxels.grid = np.arange(9) < heights[..., None]
    areas = [(z, (x2 - x1) * (y2 - y1)) for x1, y1, z, x2, y2 in voxels.maximal_spaces()]
    return sum(max((area for z, area in areas if z <= level), default=0) for level in range(9))


@pytest.mark.parametrize("name", ["dbl", "hm", "lsah", "macs"])
def test_heuristics_minimise_their_costs(name):
    stream = uniform_boxes(2, np.array(LOPSIDED), 1, 4)(np.random.default_rng(0))
    bin_, voxels, (packed,) = Bin(LOPSIDED), Voxels(LOPSIDED), play([stream], PackingRules(), heuristic(name))

    def cost(placement):
        (x, y, z, a, b, c), heights = placement, voxels.heights
        heights[x : x + a, y : y + b] = z + c
        length, width = np.ptp(np.argwhere(heights), axis=0) + 1
        return {
            "dbl": lambda: x + y + 100 * z,
            "hm": lambda: x + y + 100 * heights.sum(),
            "lsah": lambda: length * width + (length + width) * (z + c),
            "macs": lambda: -largest_free_rectangles(heights),
        }[name]()

    assert len(packed.item) > 5
    for size, placement in zip(stream.sizes.tolist(), packed.placements, strict=False):
        candidates = bin_.leaves(size, ANY_WAY) if name == "macs" else voxels.placements(size, False)
        if name == "lsah":
            spaces = voxels.maximal_spaces()
            candidates = [
                (x, y, z, a, b, c)
                for x, y, z, a, b, c in candidates
                if any((x, y) == s[:2] and x + a <= s[3] and y + b <= s[4] and s[2] + c <= 9 for s in spaces)
            ]
        assert cost(placement) == min(map(cost, candidates))
        bin_.place(placement)
        voxels.add(placement)


@pytest.mark.parametrize("name", HEURISTICS)
def test_heuristics_pack_cargo_legally(name):
    streams = [cargo(np.random.default_rng(seed)) for seed in range(4)]
    for stream, packed in zip(
        streams, play(streams, PackingRules(stability="conserving"), heuristic(name)), strict=True
    ):
        boxes = stream.take(packed.item)
        assert packed.item.tolist() == list(range(len(packed.item))) and len(packed.item) > 1
        check_bin(
            stream.bin_size, packed.placements, boxes.sizes, boxes.turns, boxes.density * boxes.sizes.prod(axis=1)
        )


def test_the_gymnasium_face():
    env = PackingEnv(1, PackingRules(stability="conserving", hints=True), render_mode="rgb_array")
    check_env(env, skip_render_check=True)
    (observation, _), total, ended = env.reset(seed=0), 0, False
    while not ended:
        observation, reward, ended, _, info = env.step(env.action_space.sample(observation["action_mask"]))
        total += reward
        assert observation in env.observation_space
    assert total == pytest.approx(info["placements"][:, 3:].prod(axis=1).sum() / 100) and total > 1
    assert env.render().shape == (420, 420, 3)

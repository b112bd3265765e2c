"""A hull with four wheels on motorised hinges, moved by sequential impulses (Catto 2005) exactly as Box2D 2.3 would.

The car is chaotic, so one differing bit soon changes a reward. Every sum here is therefore in float32 and in Box2D's
order: do not regroup one, and do not let a Python float into one.
"""

from functools import cache
from typing import Any

import numpy as np

from envs.compiled import inline, kernel
from envs.pixels.stock_car import StockCar

_BODY = [(name, "f4") for name in ("x", "y", "angle", "sin", "cos", "vx", "vy", "spin", "inv_mass", "inv_inertia")]
HULL = np.dtype([
    *_BODY,  # x and y are the centre of mass
    ("centre_x", "f4"), ("centre_y", "f4"),  # of mass, in the hull's own axes
    ("origin_x", "f4"), ("origin_y", "f4"),  # of those axes in the world: what gymnasium calls the car's position
    ("still", "f4"),  # seconds for which no part has moved
], align=True)  # fmt: skip
WHEEL = np.dtype([
    *_BODY,
    ("force_x", "f4"), ("force_y", "f4"), ("motor_speed", "f4"),  # what the tyre model asks for
    ("anchor_x", "f4"), ("anchor_y", "f4"),  # the hinge, in the hull's own axes
    ("arm_x", "f4"), ("arm_y", "f4"),  # from the hull's centre of mass to the hinge, in the world's axes
    ("kxx", "f4"), ("kxy", "f4"), ("kyy", "f4"), ("inv_det", "f4"),  # the hinge's inverse effective mass
    ("motor_mass", "f4"),
    ("pin_x", "f4"), ("pin_y", "f4"), ("motor", "f4"), ("stop", "f4"),  # impulses so far, which start the next step
    ("at_stop", "i4"),  # -1 or 1 while steered as far as it goes
    ("on_road", "?"), ("gas", "f8"), ("roll", "f8"),  # the tyre model's own; roll is in radians per second
], align=True)  # fmt: skip

_HINGES = np.array([(-55, 80), (55, 80), (-55, -82), (55, -82)]) * 0.02  # front left, front right, then the rear
_ZERO, _ONE, _DT = np.float32(0), np.float32(1), np.float32(0.02)
_VELOCITY_SWEEPS, _POSITION_SWEEPS = 180, 60
_MAX_MOTOR_IMPULSE, _MAX_STEER = _DT * np.float32(64.8), np.float32(0.4)
_LINEAR_SLOP, _ANGULAR_SLOP, _MAX_CORRECTION = np.float32(0.005), np.float32(0.034906588), np.float32(0.13962635)
_MAX_MOVE, _MAX_TURN = np.float32(2), np.float32(np.pi / 2)  # in one step
_STILL_SPEED, _STILL_SPIN, _STILL_SECONDS = np.float32(0.01), np.float32(0.034906588), np.float32(0.5)


@cache
def _blueprint() -> tuple[np.ndarray, np.ndarray]:
    """Masses and hinges, measured on gymnasium's car."""
    env, hull, wheels = StockCar(), np.zeros(1, HULL), np.zeros(4, WHEEL)
    env.begin(0)
    for part, body in ((hull, env.car.hull), (wheels, env.car.wheels[0])):
        body.linearVelocity, body.angularVelocity = (0, 0), 0
        body.ApplyLinearImpulse((1, 0), body.worldCenter, True)
        body.ApplyAngularImpulse(1, True)
        part["inv_mass"], part["inv_inertia"] = body.linearVelocity.x, body.angularVelocity
    hull["centre_x"], hull["centre_y"] = env.car.hull.localCenter
    wheels["anchor_x"], wheels["anchor_y"] = _HINGES.T
    return hull, wheels


def new_car(angle: float, x: float, y: float) -> tuple[np.ndarray, np.ndarray]:
    """A HULL and four WHEELs at rest. As in gymnasium, only the first step pulls the wheels round to their hinges."""
    hull, wheels = (part.copy() for part in _blueprint())
    hull["origin_x"], hull["origin_y"], hull["angle"], wheels["angle"] = x, y, angle, angle
    wheels["x"], wheels["y"] = (_HINGES + np.array([x, y])).T
    _place(hull, wheels)
    return hull, wheels


@inline
def _face(body: Any) -> None:
    body.sin, body.cos = np.sin(body.angle), np.cos(body.angle)


@inline
def rotated(body: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """A vector in the body's axes, in the world's."""
    return body.cos * x - body.sin * y, body.sin * x + body.cos * y


@kernel
def _place(hulls: np.ndarray, wheels: np.ndarray) -> None:
    hull = hulls[0]
    _face(hull)
    x, y = rotated(hull, hull.centre_x, hull.centre_y)
    hull.x, hull.y = x + hull.origin_x, y + hull.origin_y
    for wheel in wheels:
        _face(wheel)


@inline
def _push(hull: Any, wheel: Any, x: Any, y: Any, hull_twist: Any, wheel_twist: Any) -> None:
    """An impulse on the wheel, and its opposite on the hull."""
    hull.vx -= hull.inv_mass * x
    hull.vy -= hull.inv_mass * y
    hull.spin -= hull.inv_inertia * hull_twist
    wheel.vx += wheel.inv_mass * x
    wheel.vy += wheel.inv_mass * y
    wheel.spin += wheel.inv_inertia * wheel_twist


@inline
def _prepare_hinge(hull: Any, wheel: Any) -> None:
    """Work out what holds for the whole step, and apply the last step's impulses as a first guess."""
    x, y = rotated(hull, wheel.anchor_x - hull.centre_x, wheel.anchor_y - hull.centre_y)
    inv_mass, inv_inertia = hull.inv_mass + wheel.inv_mass, hull.inv_inertia
    wheel.arm_x, wheel.arm_y = x, y
    wheel.kxx, wheel.kxy, wheel.kyy = (
        inv_mass + y * y * inv_inertia,
        -y * x * inv_inertia,
        inv_mass + x * x * inv_inertia,
    )
    wheel.inv_det = _ONE / (wheel.kxx * wheel.kyy - wheel.kxy * wheel.kxy)
    wheel.motor_mass = _ONE / (inv_inertia + wheel.inv_inertia)
    steered = wheel.angle - hull.angle
    at_stop = -1 if steered <= -_MAX_STEER else 1 if steered >= _MAX_STEER else 0
    if at_stop != wheel.at_stop:
        wheel.at_stop, wheel.stop = at_stop, _ZERO
    hull_twist = x * wheel.pin_y - y * wheel.pin_x + wheel.motor + wheel.stop
    _push(hull, wheel, wheel.pin_x, wheel.pin_y, hull_twist, wheel.motor + wheel.stop)


@inline
def _run_motor(hull: Any, wheel: Any) -> None:
    wanted = wheel.motor - wheel.motor_mass * (wheel.spin - hull.spin - wheel.motor_speed)
    allowed = max(-_MAX_MOTOR_IMPULSE, min(wanted, _MAX_MOTOR_IMPULSE))
    twist, wheel.motor = allowed - wheel.motor, allowed
    hull.spin -= hull.inv_inertia * twist
    wheel.spin += wheel.inv_inertia * twist


@inline
def _pin_impulse(wheel: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """The impulse that changes the wheel's velocity against its hinge by (x, y)."""
    return wheel.inv_det * (wheel.kyy * x - wheel.kxy * y), wheel.inv_det * (wheel.kxx * y - wheel.kxy * x)


@inline
def _volume(a: Any, b: Any, c: Any) -> Any:
    return a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])


@inline
def _stop_impulse(hull: Any, wheel: Any, slip_x: Any, slip_y: Any) -> tuple[Any, Any, Any]:
    """The impulse and twist that hold a wheel on its hinge and against its stop, by Cramer's rule."""
    kxz, kyz = -wheel.arm_y * hull.inv_inertia, wheel.arm_x * hull.inv_inertia
    a, b, c = (wheel.kxx, wheel.kxy, kxz), (wheel.kxy, wheel.kyy, kyz), (kxz, kyz, hull.inv_inertia + wheel.inv_inertia)
    slip, scale = (slip_x, slip_y, wheel.spin - hull.spin), -_ONE / _volume(a, b, c)
    x, y, twist = scale * _volume(slip, b, c), scale * _volume(a, slip, c), scale * _volume(a, b, slip)
    if (wheel.stop + twist) * wheel.at_stop > 0:  # a stop cannot pull, so it lets go
        x, y = _pin_impulse(wheel, wheel.stop * kxz - slip_x, wheel.stop * kyz - slip_y)
        twist = -wheel.stop
    return x, y, twist


@inline
def _hold_hinge(hull: Any, wheel: Any) -> tuple[Any, Any]:
    """Make the wheel move with its hinge, and return the impulse that it took."""
    slip_x, slip_y = wheel.vx - hull.vx + hull.spin * wheel.arm_y, wheel.vy - hull.vy - hull.spin * wheel.arm_x
    if wheel.at_stop:
        x, y, twist = _stop_impulse(hull, wheel, slip_x, slip_y)
        wheel.stop += twist
        _push(hull, wheel, x, y, wheel.arm_x * y - wheel.arm_y * x + twist, twist)
    else:
        x, y = _pin_impulse(wheel, -slip_x, -slip_y)
        _push(hull, wheel, x, y, wheel.arm_x * y - wheel.arm_y * x, _ZERO)
    return x, y


@inline
def _motion(hull: Any, wheels: np.ndarray) -> Any:
    """Everything that a sweep both reads and changes."""
    a, b, c, d = wheels[0], wheels[1], wheels[2], wheels[3]
    return (
        hull.vx, hull.vy, hull.spin,
        a.vx, a.vy, a.spin, a.motor, a.stop, b.vx, b.vy, b.spin, b.motor, b.stop,
        c.vx, c.vy, c.spin, c.motor, c.stop, d.vx, d.vy, d.spin, d.motor, d.stop,
    )  # fmt: skip


@kernel
def _solve_velocities(hull: Any, wheels: np.ndarray) -> None:
    """The result of all 180 sweeps. Rounding soon traps them in a cycle, whose whole turns need not be run."""
    impulses = np.empty((_VELOCITY_SWEEPS, 4, 2), np.float32)
    done, marked_at, marked = 0, 0, _motion(hull, wheels)
    while done < _VELOCITY_SWEEPS:
        for index in range(3, -1, -1):
            _run_motor(hull, wheels[index])
            impulses[done, index, 0], impulses[done, index, 1] = _hold_hinge(hull, wheels[index])
        done += 1
        motion = _motion(hull, wheels)
        if motion == marked:
            period = done - marked_at
            skipped = (_VELOCITY_SWEEPS - done) // period * period
            for sweep in range(done, done + skipped):
                for index in range(4):
                    impulses[sweep, index, 0] = impulses[sweep - period, index, 0]
                    impulses[sweep, index, 1] = impulses[sweep - period, index, 1]
            done += skipped
        elif done - marked_at > done // 4:  # the marks spread out, so that longer cycles are found too
            marked_at, marked = done, motion
    for sweep in range(_VELOCITY_SWEEPS):
        for index in range(4):
            wheels[index].pin_x += impulses[sweep, index, 0]
            wheels[index].pin_y += impulses[sweep, index, 1]


@inline
def _coast(body: Any) -> None:
    x, y, turn = _DT * body.vx, _DT * body.vy, _DT * body.spin
    if x * x + y * y > _MAX_MOVE * _MAX_MOVE:
        share = _MAX_MOVE / np.sqrt(x * x + y * y)
        body.vx, body.vy = body.vx * share, body.vy * share
    if turn * turn > _MAX_TURN * _MAX_TURN:
        body.spin *= _MAX_TURN / abs(turn)
    body.x += _DT * body.vx
    body.y += _DT * body.vy
    body.angle += _DT * body.spin


@kernel
def _close_gap(hull: Any, wheel: Any) -> Any:
    """Move a wheel back to its hinge and within its stops. True if it was already near enough."""
    excess = _ZERO
    if wheel.at_stop:
        side = np.float32(wheel.at_stop)
        excess = side * (wheel.angle - hull.angle) - _MAX_STEER
        twist = -wheel.motor_mass * side * max(_ZERO, min(excess - _ANGULAR_SLOP, _MAX_CORRECTION))
        hull.angle -= hull.inv_inertia * twist
        wheel.angle += wheel.inv_inertia * twist
    _face(hull)
    arm_x, arm_y = rotated(hull, wheel.anchor_x - hull.centre_x, wheel.anchor_y - hull.centre_y)
    gap_x, gap_y = wheel.x - hull.x - arm_x, wheel.y - hull.y - arm_y
    inv_mass, inv_inertia = hull.inv_mass + wheel.inv_mass, hull.inv_inertia
    wheel.kxx, wheel.kyy = inv_mass + inv_inertia * arm_y * arm_y, inv_mass + inv_inertia * arm_x * arm_x
    wheel.kxy = -inv_inertia * arm_x * arm_y
    wheel.inv_det = _ONE / (wheel.kxx * wheel.kyy - wheel.kxy * wheel.kxy)
    x, y = _pin_impulse(wheel, -gap_x, -gap_y)
    hull.x -= hull.inv_mass * x
    hull.y -= hull.inv_mass * y
    hull.angle -= inv_inertia * (arm_x * y - arm_y * x)
    wheel.x += wheel.inv_mass * x
    wheel.y += wheel.inv_mass * y
    return np.sqrt(gap_x * gap_x + gap_y * gap_y) <= _LINEAR_SLOP and excess <= _ANGULAR_SLOP


@kernel
def _solve_positions(hull: Any, wheels: np.ndarray) -> bool:
    for _ in range(_POSITION_SWEEPS):
        solved = True
        for index in range(3, -1, -1):
            solved &= _close_gap(hull, wheels[index])
        if solved:
            return True
    return False


@inline
def _moving(body: Any) -> bool:
    too_fast = body.vx * body.vx + body.vy * body.vy > _STILL_SPEED * _STILL_SPEED
    return too_fast or body.spin * body.spin > _STILL_SPIN * _STILL_SPIN


@kernel
def _settle(hull: Any, wheels: np.ndarray, solved: bool) -> None:
    """A car that has hardly moved for half a second is stopped dead."""
    moving = _moving(hull)
    for wheel in wheels:
        moving |= _moving(wheel)
    hull.still = _ZERO if moving else hull.still + _DT
    if solved and hull.still >= _STILL_SECONDS:
        hull.still = hull.vx = hull.vy = hull.spin = _ZERO
        for wheel in wheels:
            wheel.vx = wheel.vy = wheel.spin = _ZERO


@kernel
def move(hull: Any, wheels: np.ndarray) -> None:
    """One frame under the wheels' forces and motor speeds."""
    for index in range(3, -1, -1):
        wheel = wheels[index]
        wheel.vx += _DT * (wheel.inv_mass * wheel.force_x)
        wheel.vy += _DT * (wheel.inv_mass * wheel.force_y)
        _prepare_hinge(hull, wheel)
    _solve_velocities(hull, wheels)
    _coast(hull)
    for wheel in wheels:
        _coast(wheel)
    _settle(hull, wheels, _solve_positions(hull, wheels))
    _face(hull)
    for wheel in wheels:
        _face(wheel)
    x, y = rotated(hull, hull.centre_x, hull.centre_y)
    hull.origin_x, hull.origin_y = hull.x - x, hull.y - y

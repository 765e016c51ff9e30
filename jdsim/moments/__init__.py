"""`stream` as pure, jittable steps, for an evaluation loop or for several devices.

>>> x, y, inputs = jax.random.normal(jax.random.key(0), (3, 100, 8))
>>> empty = moments.init(x, y, inputs)
>>> first = moments.update(empty, x[:30], y[:30], inputs[:30])
>>> rest = moments.update(empty, x, y, inputs, mask=jnp.arange(100) >= 30)
>>> scores = moments.finalize(moments.merge(first, rest))
>>> bool(jnp.isclose(scores[0, 0], dcka(x, y, inputs), atol=1e-4))
True
"""

from jdsim.moments.accumulate import finalize, init, merge, update

__all__ = ["finalize", "init", "merge", "update"]

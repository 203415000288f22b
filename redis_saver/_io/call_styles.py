"""Makes a public function and its async twin of one operation, so its signature stands once."""

import inspect
from collections.abc import Callable, Coroutine
from types import MethodType
from typing import Any, get_args

from redis_saver._io.drivers import Driver
from redis_saver._io.effects import Op, P, T


def twins(
    operation: Callable[P, Op[T]], *, on: str | Callable[..., Driver] = "self"
) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """Return `name` and `aname` for `_name`.

    `on` is its argument whose connections they use, or finds their driver from all the arguments.
    """
    signature = inspect.signature(operation)
    if isinstance(on, str):
        position = list(signature.parameters).index(on)
        kind = operation.__annotations__.get(on, object)

    def driver_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Driver:
        if not isinstance(on, str):
            return on(*args, **kwargs)
        owner: Any = args[position] if position < len(args) else kwargs.get(on)
        if not isinstance(owner, kind):
            expected = f"Redis{kind.__name__} or AsyncRedis{kind.__name__}"
            raise TypeError(f"expected a {expected}, not {type(owner).__name__}")
        return owner._driver  # type: ignore[no-any-return]

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return driver_in(args, kwargs).run(operation(*args, **kwargs))

    async def awaiting(*args: P.args, **kwargs: P.kwargs) -> T:
        return await driver_in(args, kwargs).arun(operation(*args, **kwargs))

    result, name = get_args(signature.return_annotation)[-1], operation.__name__
    for twin, prefix in (blocking, ""), (awaiting, "a"):
        twin.__name__ = prefix + name.removeprefix("_")
        twin.__qualname__ = operation.__qualname__.removesuffix(name) + twin.__name__
        twin.__module__, twin.__doc__ = operation.__module__, operation.__doc__
        twin.__annotations__ = operation.__annotations__ | {"return": result}
        vars(twin)["__signature__"] = signature.replace(return_annotation=result)
    operation.__qualname__ = blocking.__qualname__  # The error for a wrong argument shows it.
    return blocking, awaiting


def is_twin(method: object) -> bool:
    """Tell a method that `twins` made from one that overrides or wraps it."""
    return type(method) is MethodType and getattr(method.__func__, "__globals__", None) is globals()

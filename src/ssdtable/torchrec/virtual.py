"""Reads TorchRec's configs of virtual tables, and refuses the settings that mean something else."""

from collections.abc import Mapping
from typing import Any

from torchrec.modules.embedding_configs import NoEvictionPolicy, TimestampBasedEvictionPolicy

from ssdtable._arguments import integer
from ssdtable.errors import UnsupportedError
from ssdtable.fbgemm.settings import refuse
from ssdtable.fbgemm.zero_collision import REFUSED

_OF_POLICY = {
    "training_id_eviction_trigger_count": "expiry whenever a rank has so many ids",
    "max_inference_id_num_per_rank": "a limit on the rows that are published",
}
_DISABLED = 0  # of FBGEMM's triggers of eviction


def lifetime_minutes(config: Any, plan: Any, fused_params: Mapping[str, Any]) -> int:
    """Returns how long a virtual table keeps a row that is not updated, or 0 for ever."""
    policy, where = config.virtual_table_eviction_policy, f' of table "{config.name}"'
    kernel = getattr(plan.key_value_params, "kvzch_tbe_config", None) or fused_params.get(
        "kvzch_tbe_config"
    )
    if kernel:
        refuse(kernel._asdict(), REFUSED, where)
    if policy is None or type(policy) is NoEvictionPolicy:
        return 0
    if type(policy) is not TimestampBasedEvictionPolicy:
        raise UnsupportedError(
            f"{type(policy).__name__}{where} is not supported, since rows keep no count or score; "
            "use TimestampBasedEvictionPolicy or NoEvictionPolicy, and admit_after= to keep rare "
            "ids out"
        )
    refuse(vars(policy), _OF_POLICY, where)
    minutes = integer(f"eviction_ttl_mins{where}", policy.eviction_ttl_mins, 0)
    if policy.inference_eviction_ttl_mins != minutes:
        raise UnsupportedError(
            f"inference_eviction_ttl_mins{where} is {policy.inference_eviction_ttl_mins}, and a "
            f"row has only one lifetime, here {minutes}; leave it out"
        )
    return 0 if kernel and kernel.kvzch_eviction_trigger_mode == _DISABLED else minutes

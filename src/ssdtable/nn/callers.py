"""Tells which part of torch or PEFT is asking about a module, or about its entry in a state_dict.

Each wants another answer, and none has a hook or an argument that says who it is.
"""

import inspect
from types import FrameType

WRAPPING = "torch.nn.parallel.distributed", "__init__"
MAPPING_PARAMETERS = "torch.distributed.checkpoint.state_dict", "_verify_options"
FOLLOWING_A_KEY = "torch.distributed.checkpoint.state_dict", "_get_fqns"
PARAMETRIZING = "torch.nn.utils.parametrize", "register_parametrization"
RENAMING_KEYS = "torch.distributed.checkpoint.state_dict", "_load_model_state_dict"
TRUNCATING = "torch.nn.init", "_no_grad_trunc_normal_"
PLANNING_A_LOAD = "torch.distributed.checkpoint.default_planner", "create_default_local_load_plan"
SAVING_ADAPTERS = "peft.utils.save_and_load", "get_peft_model_state_dict"
LOADING_ADAPTERS = "peft.utils.save_and_load", "set_peft_model_state_dict"


def frame_of(function: tuple[str, str]) -> FrameType | None:
    """Returns the frame of the function, by module and name, if it is a caller."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != function:
        frame = frame.f_back
    return frame

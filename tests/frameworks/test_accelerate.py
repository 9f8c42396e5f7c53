"""accelerate trains the same weights with our classes as with torch's."""

import pytest
import torch
from accelerate import Accelerator
from frameworks.common import MAX_NORM, SETTINGS, assert_drops_in, each_class, loader, loss_of, network

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@each_class
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_clipping_accumulation_a_scheduler_and_a_resume(name, precision, tmp_path):
    def train(library, folder, resume):
        accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        if precision == "fp16":  # accelerate makes its scaler only for a GPU
            accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=2.0**19), True
        model = network()
        optimizer = getattr(library, name)(model.parameters(), **SETTINGS[name])
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 12)
        model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, loader(), schedule)
        if resume:
            accelerator.load_state(resume)
        skipped = []
        for epoch in range(2 if resume else 0, 5):
            optimizer.train()
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                    optimizer.step()
                    schedule.step()  # it waits if the scaler has skipped the step
                    optimizer.zero_grad()
                    skipped.append(optimizer.step_was_skipped)
            optimizer.eval()
            if epoch == 1:
                accelerator.save_state(folder)
        assert resume or any(skipped) == (precision == "fp16")
        return model

    assert_drops_in(train, tmp_path)

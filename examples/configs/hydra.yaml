# For Hydra: scheduler = hydra.utils.instantiate(config.scheduler, optimizer)
steps: 1000
scheduler:
  _target_: paceline.torch.Scheduler
  _convert_: all
  total: ${steps}
  plan: |
    Controller(
      wsd(lr, total, warmup=0.01 * total, decay=0.2 * total),
      Rule(Trend(0.2 * total), Cut(0.5)),
    )
  extra:
    weight_decay: linear(0.01, 0.1, total)

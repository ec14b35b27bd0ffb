# For LightningCLI: python train.py fit --config lightning.yaml
trainer:
  max_epochs: 4
  callbacks:
    - class_path: paceline.lightning.Scheduler
      init_args:
        plan: |
          Controller(
            cosine(lr, 0, total, warmup=0.05 * total),
            Rule(Patience(2), Cut(0.5), metric="val_loss"),
            Rule(Divergence(), Rollback()),
          )
        deadline:
          class_path: paceline.Deadline
          init_args: {seconds: 14000}

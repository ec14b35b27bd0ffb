"""Names as Keras, transformers, TRL, Ultralytics, mmdetection and RL trainers log them."""

import pytest

from paceline._core import higher_is_better

HIGHER = """
    val_accuracy val_acc valAcc Acc@1 eval_top1 Prec@5 val_sparse_top_k_categorical_accuracy
    acc_norm val_auc val_roc_auc valAUC val_auroc eval_f1 macroF1 val_f1_score eval_recall hmean
    val_r2 valR2 val_r2_score eval_matthews_correlation eval_pearson eval_spearmanr
    train/explained_variance val/AP50 bbox/AP coco/bbox_mAP metrics/mAP50(B) metrics/mAP50-95(B)
    metrics/precision(B) mIoU val_mean_iou val_dice mDice eval_bleu eval_sacrebleu eval_rougeL
    eval_exact_match pass@1 ndcg@10 val_mrr val_psnr val_ssim si_sdr
    reward rewards/accuracies rewards/margins rewards/format_reward/mean critic/score/mean
    rollout/ep_rew_mean eprewmean eval/mean_reward charts/episodic_return AverageReturn
    episode_reward_mean rollout/success_rate win_rate
"""
LOWER = """
    loss val_loss eval_loss dice_loss val_iou_loss loss_ap ssimLoss reward_loss RewardLoss
    reward_std rewards/format_reward/std frac_reward_zero_std StdReturn rewards/rejected
    reward_kl reward_penalty kl approx_kl objective/kl grad_norm reward_model/grad_norm entropy
    val_error error_rate top1_err val-error-top5 word_error_rate eval_wer eval_cer inaccuracy
    val_mae val_rmse val_mean_absolute_percentage_error val_mape eval_perplexity val_ppl
    fid_score brier_score lpips hausdorff_distance eval_runtime reward_time
    layer2 lr learning_rate gap overlap stop accumulated heatmap value 損失
"""


@pytest.mark.parametrize("name", HIGHER.split())
def test_higher_is_better_where_the_name_says_so(name):
    assert higher_is_better(name)


@pytest.mark.parametrize("name", [*LOWER.split(), "", "2", "r"])
def test_any_other_name_is_minimised(name):
    assert not higher_is_better(name)

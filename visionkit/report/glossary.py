"""Plain-language definitions of the terms in a report."""

# One sentence for each metric, by key. A summary metric is defined on its card, and a per-class metric
# above its table.
METRIC_DEFINITIONS = {
    "accuracy": "The fraction of all images that are classified correctly.",
    "balanced_accuracy": "The mean of the classes' sensitivities, so a rare class counts as much as a common "
    "one.",
    "macro_f1": "The mean of the classes' F1 scores, each of which is high only with few missed images and "
    "few false alarms.",
    "micro_f1": "F1 with all labels counted together, so common labels count more than rare ones.",
    "mean_average_precision": "How well the images that have a label are ranked above those that lack it, "
    "averaged over the labels.",
    "quadratic_kappa": "The agreement with the labels: 1 is perfect and 0 is chance. An error counts by its "
    "squared distance in grades.",
    "mean_absolute_error": "The average distance between the prediction and the label. Lower is better.",
    "r2": "The fraction of the labels' variance that the model explains: 1 is perfect, and always predicting "
    "the mean scores 0.",
    "sensitivity": "Also called recall: of the images of the class, the fraction that the model detects.",
    "specificity": "Of the other images, the fraction that the model does not assign to the class.",
    "precision": "The positive predictive value: of the images that the model assigns to the class, the "
    "fraction that belong to it.",
    "npv": "The negative predictive value: of the images that the model does not assign to the class, the "
    "fraction that do not belong to it.",
    "f1": "The harmonic mean of sensitivity and precision, which is high only if both are.",
    "roc_auc": "The area under the ROC curve: the chance that an image of the class gets a higher "
    "probability than another image, where 0.5 is guessing.",
    "average_precision": "The precision averaged over all decision thresholds, where guessing scores the "
    "prevalence of the class.",
}
HEATMAP_METHOD_DEFINITIONS = {
    "Grad-CAM": "weights the network's last spatial layer by its effect on the prediction",
    "patch attribution": "shows how much each small square of the image adds to the prediction",
}

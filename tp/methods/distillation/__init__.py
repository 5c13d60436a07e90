"""On-policy distillation: a teacher corrects what the student has sampled."""

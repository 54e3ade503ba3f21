"""Recording a stretch of the trunk and running it again."""

# Example alerts. They assume a scrape job named skillgate.
groups:
  - name: skillgate
    rules:
      - alert: SkillgateDown
        expr: up{job="skillgate"} == 0 or skillgate_store_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} or its database does not answer."
      - alert: SkillgateWriteInDoubt
        expr: max(skillgate_writes_in_doubt) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A write may or may not have happened. Check and resolve it at /ui/doubt.
      - alert: SkillgateSkillFailing
        expr: >-
          sum by (skill) (rate(skillgate_calls_total{status=~"timeout|skill_crashed|invalid_output|skill_unavailable"}[5m]))
          / sum by (skill) (rate(skillgate_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "More than 5% of the calls of {{ $labels.skill }} fail."
      - alert: SkillgateSkillSlow
        expr: histogram_quantile(0.95, sum by (skill, le) (rate(skillgate_call_duration_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "One call in twenty of {{ $labels.skill }} takes more than 5 s."
      - alert: SkillgateOverloaded
        expr: sum(rate(skillgate_calls_total{status="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Calls are being turned away.
      - alert: SkillgateUpstreamOpen
        expr: max by (upstream) (avg_over_time(skillgate_upstream_open[5m])) > 0.5
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.upstream }} keeps failing, so its calls are refused."
      - alert: SkillgateSkillNotLoading
        expr: max by (status) (skillgate_skills{status=~"stale|unavailable"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Some skills are {{ $labels.status }}. /ui/skills says why."
      - alert: SkillgateConfigRefused
        expr: max(skillgate_config_refused) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The configuration file has a mistake, so a restart would fail. /ui/config says which.
      - alert: SkillgateApprovalsWaiting
        expr: max(skillgate_approvals_pending) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Approvals have been waiting for half an hour, at /ui/approvals.
      - alert: SkillgateBudgetNearlySpent
        expr: max by (budget) (skillgate_budget_nearly_spent) > 0
        labels: {severity: ticket}
        annotations:
          summary: "The budget {{ $labels.budget }} is nearly spent. /ui/rules says by whom."

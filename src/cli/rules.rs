//! `skillgate policies` and `skillgate budgets`: the rules of a running gateway, and a trial of a new policy.

use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};

#[derive(Args)]
pub struct PoliciesCommand {
    #[command(subcommand)]
    action: Option<PoliciesAction>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Subcommand)]
enum PoliciesAction {
    /// List the policies in effect. This is the default
    List,
    /// Show the past calls to which a new policy would have applied
    Try(TrialArgs),
}

#[derive(Args)]
struct TrialArgs {
    /// A skill's name or a glob. Repeat it for several
    #[arg(long, value_name = "GLOB", required = true)]
    skills: Vec<String>,
    /// The condition, such as 'params.amount > 200' [default: every call]
    #[arg(long, value_name = "EXPRESSION")]
    when: Option<String>,
    /// Only the calls of this project
    #[arg(long)]
    project: Option<String>,
    /// Try the calls since this time, date or age: 2026-03-01T09:00:00Z, 2026-03-01 or 2h
    #[arg(long, value_name = "TIME", default_value = "7d")]
    since: String,
    /// The most calls to list. All are counted
    #[arg(long, default_value = "20")]
    limit: std::num::NonZeroUsize,
}

#[derive(Args)]
pub struct BudgetsCommand {
    /// Only this budget
    name: Option<String>,
    /// Only the accounts of this project
    #[arg(long)]
    project: Option<String>,
    /// Only the account of this caller or end user
    #[arg(long)]
    holder: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

const COUNTS: [&str; 4] = ["examined", "matched", "failed", "undecided"];

impl PoliciesCommand {
    pub async fn run(self) -> Result<()> {
        let remote = &self.remote;
        let reply = match &self.action {
            Some(PoliciesAction::Try(trial)) => trial.run(remote).await?,
            Some(PoliciesAction::List) | None => remote.send(remote.request(Method::GET, &["policies"])?).await?,
        };
        let listed = items(&reply["items"]);
        if self.json {
            print::json(&reply);
        } else if let Some(PoliciesAction::Try(_)) = self.action {
            print_trial(&reply);
        } else if listed.is_empty() {
            print::line("There are no policies. The `policies` setting adds them.");
        } else {
            print::table(&["name", "skills", "then", "when"], listed);
            listed.iter().for_each(print_diagnostics);
        }
        Ok(())
    }
}

impl TrialArgs {
    /// Asks until every record has been examined, and returns the replies as one.
    async fn run(&self, remote: &RemoteGateway) -> Result<Value> {
        let ask = async |cursor: Option<&str>| {
            let request = remote.request(Method::POST, &["policies", "try"])?.query(&[("limit", self.limit)]);
            let filters = [("since", Some(&*self.since)), ("project", self.project.as_deref()), ("cursor", cursor)];
            remote.send(request.query(&filters).json(&json!({"skills": self.skills, "when": self.when}))).await
        };
        let mut whole = ask(None).await?;
        while let Value::String(cursor) = whole["next_cursor"].take() {
            let mut more = ask(Some(&cursor)).await?;
            for count in COUNTS {
                whole[count] = [&whole, &more].iter().filter_map(|reply| reply[count].as_u64()).sum::<u64>().into();
            }
            let listed = items(&whole["items"]).iter().chain(items(&more["items"]));
            whole["items"] = listed.take(self.limit.get()).cloned().collect();
            whole["next_cursor"] = more["next_cursor"].take();
        }
        Ok(whole)
    }
}

impl BudgetsCommand {
    pub async fn run(self) -> Result<()> {
        let filters = [("name", self.name), ("project", self.project), ("holder", self.holder)];
        let reply = self.remote.send(self.remote.request(Method::GET, &["budgets"])?.query(&filters)).await?;
        let budgets = items(&reply["items"]);
        if self.json {
            print::json(&reply);
        } else if budgets.is_empty() {
            print::line("There are no budgets. The `budgets` setting adds them.");
        } else {
            let columns = ["name", "max", "every", "project", "holder", "spent", "left", "more_free_at"];
            print::table(&columns, &Vec::from_iter(budgets.iter().flat_map(rows_of)));
            for budget in budgets {
                if budget["has_more"] == true {
                    print::line(&format!("{} has more accounts. --holder finds one.", print::cell(&budget["name"])));
                }
                print_diagnostics(budget);
            }
        }
        Ok(())
    }
}

/// A row for each of a budget's accounts, or one that says that nothing is spent.
fn rows_of(budget: &Value) -> Vec<Value> {
    let mut rows = items(&budget["accounts"]).to_vec();
    rows.extend(rows.is_empty().then(|| json!({"spent": 0, "left": budget["max"]})));
    for row in &mut rows {
        ["name", "max", "every"].into_iter().for_each(|field| row[field] = budget[field].clone());
    }
    rows
}

fn print_trial(trial: &Value) {
    print_diagnostics(trial);
    if !items(&trial["items"]).is_empty() {
        print::table(&["id", "skill", "on_behalf_of", "status", "arguments", "problem"], items(&trial["items"]));
    }
    let [examined, matched, failed, undecided] = COUNTS.map(|count| trial[count].as_u64().unwrap_or_default());
    print::line(&format!("It would have applied to {matched} of {examined} calls."));
    if failed > 0 {
        print::line(&format!("For {failed} of those, the reason is that its condition cannot be evaluated."));
    }
    if undecided > 0 {
        print::line(&format!(
            "{undecided} are undecided, since their records lack the claims or arguments that it reads."
        ));
    }
}

fn print_diagnostics(rule: &Value) {
    for diagnostic in items(&rule["diagnostics"]) {
        let [message, hint] = ["message", "hint"].map(|field| diagnostic[field].as_str().unwrap_or_default());
        print::line(&print::plain(&format!("warning: {message} ({hint})")));
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

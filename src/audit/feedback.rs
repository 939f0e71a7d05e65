//! Takes feedback on calls, and lists it. Whoever may read a call may do both.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AuditLog, AuditResult, check_note, search::AuditSearch};
use crate::{
    envelope::Failure,
    store::{
        Record,
        feedback::{Feedback, FeedbackFilter, ListedFeedback, Rating},
    },
    text::{clip, is_in},
};

/// The filters that mean what they mean in a search of the audit log.
const COMMON_FILTERS: &str = "skill caller project on_behalf_of since until limit cursor";
const OWN_FILTERS: &str = "rating expected_skill given_by invocation_id";

/// Give a `rating`, an `expected_skill`, or both.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Opinion {
    /// Without it, the call is good if it used `expected_skill`, and bad otherwise.
    pub rating: Option<Rating>,
    /// The skill that should have been used.
    pub expected_skill: Option<String>,
    /// A remark for whoever reads the feedback.
    pub note: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct FeedbackPage {
    /// Newest first. A page can be short, so go on until `next_cursor` is null.
    items: Vec<ListedFeedback>,
    next_cursor: Option<String>,
}

impl AuditLog<'_> {
    /// Adds feedback to what the call has. Without a `rating`, the call is good if it used the expected skill, and bad
    /// otherwise.
    pub async fn give_feedback(
        self,
        id: &str,
        Opinion { rating, expected_skill, note }: Opinion,
    ) -> AuditResult<Feedback> {
        note.iter().try_for_each(|note| check_note(note))?;
        let (record, catalog) = (self.find(id).await?, self.gateway.loader.catalog());
        let canonical_name = |name: String| match catalog.find(&name).filter(|entry| self.caller.allows(&entry.name)) {
            Some(entry) => Ok(entry.name.clone()),
            None => Err(crate::catalog::access::unknown(&catalog, self.caller, &name)),
        };
        let expected_skill = expected_skill.map(canonical_name).transpose()?;
        let implied = expected_skill
            .as_ref()
            .map(|it| if record.skill.as_ref() == Some(it) { Rating::Good } else { Rating::Bad });
        let rating = rating
            .or(implied)
            .ok_or_else(|| Failure::invalid("Give a `rating` of \"good\" or \"bad\", or an `expected_skill`."))?;
        let (store, given_by) = (&self.gateway.store, self.caller.name.to_string());
        let own = FeedbackFilter {
            invocation_id: Some(record.id.clone()),
            given_by: Some(given_by.clone()),
            ..FeedbackFilter::default()
        };
        let (id, given_at) = Record::new_id();
        let feedback = Feedback { id, given_by, given_at, rating, expected_skill, note };
        store.add_feedback(&record.id, &feedback).await?;
        if let Some(learner) = &self.gateway.router.learner {
            learner.review_call(&record.id).await?;
            learner.request_refresh();
        }
        Ok(store.search_feedback(&own, 1).await?.pop().map_or(feedback, |stored| stored.feedback))
    }

    /// Returns one page of the feedback that fits a query string.
    pub async fn list_feedback(self, pairs: &[(String, String)]) -> AuditResult<FeedbackPage> {
        let (mut filter, limit) = parse_filters(pairs)?;
        if let Some(name) = &mut filter.expected_skill
            && let Some(entry) = self.gateway.loader.catalog().find(name)
        {
            name.clone_from(&entry.name);
        }
        let asks_for_hidden_skill = filter.expected_skill.as_ref().is_some_and(|name| !self.may_see_skill(name));
        let Some(common) = self.restrict_to_caller(&filter.common).filter(|_| !asks_for_hidden_skill) else {
            return Ok(FeedbackPage::default());
        };
        let mut items = self.gateway.store.search_feedback(&FeedbackFilter { common, ..filter }, limit + 1).await?;
        let next_cursor = (items.len() > limit).then(|| items[limit - 1].feedback.id.clone());
        items.truncate(limit);
        items.retain(|it| self.may_see_call(it.skill.as_deref(), &it.caller, &it.status));
        items.iter_mut().for_each(|it| self.hide_expected_skill(&mut it.feedback));
        Ok(FeedbackPage { items, next_cursor })
    }
}

/// Returns the filter, and the size of a page.
fn parse_filters(pairs: &[(String, String)]) -> AuditResult<(FeedbackFilter, usize)> {
    let (mut filter, mut common) = (FeedbackFilter::default(), Vec::new());
    for (name, value) in pairs {
        let was_given = match name.as_str() {
            "rating" => {
                let rating = serde_json::from_value(value.as_str().into());
                filter.rating.replace(rating.map_err(|_| Failure::invalid("`rating` must be good or bad."))?).is_some()
            }
            "expected_skill" => filter.expected_skill.replace(value.clone()).is_some(),
            "given_by" => filter.given_by.replace(value.clone()).is_some(),
            "invocation_id" => filter.invocation_id.replace(value.clone()).is_some(),
            _ if is_in(COMMON_FILTERS, name) => {
                common.push((name.clone(), value.clone()));
                false
            }
            _ => {
                let names = format!("{OWN_FILTERS} {COMMON_FILTERS}").replace(' ', ", ");
                return Err(Failure::invalid(format!("`{}` is not a filter. They are {names}.", clip(name, 60))));
            }
        };
        if was_given {
            return Err(Failure::invalid(format!("`{name}` is given twice. A filter takes one value.")));
        }
    }
    let search = AuditSearch::parse(&common)?;
    let limit = search.page_size();
    Ok((FeedbackFilter { common: search.filter, ..filter }, limit))
}

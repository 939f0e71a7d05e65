//! Shows operators the examples that the router has learned, and lets an admin delete them.
//!
//! An example holds a user's words and serves a whole project, so no agent may read one, not even its own.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    envelope::Failure,
    store::{
        events::NewEvent,
        learning::{ExampleFilter, LearnedExample},
    },
    trust::{Role, Scope},
};

const DELETED_PER_COMMIT: usize = 1000;

#[derive(Default, Serialize, ToSchema)]
pub struct LearnedExamples {
    /// Newest first. A page can be short, so go on until `next_cursor` is null.
    items: Vec<LearnedExample>,
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct DeletedExamples {
    pub deleted: u64,
}

impl AuditLog<'_> {
    /// An auditor sees its own project's examples, and an admin everyone's.
    pub async fn list_learned(self, mut filter: ExampleFilter, limit: usize) -> AuditResult<LearnedExamples> {
        self.caller.require(Role::Auditor)?;
        if let Scope::Project(own) = self.caller.scope(Role::Auditor)
            && filter.project.get_or_insert_with(|| own.into()) != own
        {
            return Ok(LearnedExamples::default());
        }
        if let Some(name) = &mut filter.skill
            && let Some(entry) = self.gateway.loader.catalog().find(name)
        {
            name.clone_from(&entry.name);
        }
        let mut items = self.gateway.store.learned_examples(&filter, limit + 1).await?;
        let next_cursor = (items.len() > limit).then(|| items[limit - 1].id.clone());
        items.truncate(limit);
        items.retain(|example| self.may_see_skill(&example.skill));
        Ok(LearnedExamples { items, next_cursor })
    }

    /// Deletes every example that the same filter would list.
    pub async fn delete_learned(self, mut filter: ExampleFilter) -> AuditResult<DeletedExamples> {
        self.caller.require(Role::Admin)?;
        let ExampleFilter { id, skill, project, caller, on_behalf_of, cursor, limit } = &filter;
        if [id, skill, project, caller, on_behalf_of].iter().all(|it| it.is_none())
            || cursor.is_some()
            || limit.is_some()
        {
            return Err(Failure::invalid(
                "Say which examples to delete, by `id`, `skill`, `project`, `caller` or `on_behalf_of`, and by nothing else.",
            ));
        }
        let mut deleted = 0;
        loop {
            let page = self.list_learned(filter.clone(), DELETED_PER_COMMIT).await?;
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            page.items.into_iter().for_each(|it| groups.entry((it.project, it.skill)).or_default().push(it.id));
            for ((project, skill), ids) in groups {
                let (by, project, skill) = (Some(&*self.caller.name), Some(&*project), Some(&*skill));
                let event = NewEvent { kind: "learned.deleted", by, project, skill, details: json!({}) };
                deleted += self.gateway.store.delete_examples(&ids, event).await?;
            }
            filter.cursor = page.next_cursor;
            if filter.cursor.is_none() {
                self.gateway.router.learner.iter().for_each(|learner| learner.request_refresh());
                return Ok(DeletedExamples { deleted });
            }
        }
    }
}

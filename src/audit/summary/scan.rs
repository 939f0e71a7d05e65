//! Goes through a conversation's calls once, newest first. It counts each call once, and keeps those that matter most.

use std::collections::HashSet;

use uuid::Uuid;

use super::{
    fit::{Gap, Totals},
    kind::{Kind, State},
};
use crate::{
    audit::{AuditLog, AuditResult},
    principal::Principal,
    store::{RecordFilter, conversation::CallState},
    trust::{Role, Scope},
};

const CALLS_PER_PAGE: usize = 2000;
/// The scan ends after this many records, and the summary then says that older calls are missing.
const MAX_CALLS: usize = 200_000;
/// About what a page of records and the entries that are kept take together.
const PAGE_BYTES: usize = 2 << 20;

/// One request for a summary.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub log: AuditLog<'a>,
    pub conversation_id: &'a str,
    pub end_user: Option<&'a str>,
}

/// A call or an approval that may get a line.
pub struct Entry {
    /// The id of an approval or of a record that the reader may read.
    pub id: String,
    pub state: State,
    pub skill: Option<String>,
    /// The pipeline or the skill that made the call.
    pub parent_skill: Option<String>,
    /// `success` or an error code.
    pub status: String,
    /// Whether the call that ran belongs to another conversation or principal.
    pub ran_elsewhere: bool,
    /// Whose call it is, where an auditor or an admin reads another's.
    pub owner: Option<[Option<String>; 3]>,
}

#[derive(Default)]
pub struct Scan {
    /// By kind, and newest first within each.
    pub entries: Vec<Entry>,
    pub totals: Totals,
    /// The calls and approvals that have been counted. A replay leads to the same one again.
    counted: HashSet<Uuid>,
}

impl Reader<'_> {
    pub async fn scan(self, max_entries: usize) -> AuditResult<Scan> {
        let gateway = self.log.gateway;
        let (mut filter, mut scan) = (self.filter(), Scan::default());
        let _page_memory = gateway.memory.reserve(PAGE_BYTES).await?;
        // Approvals come first, so that one which is used meanwhile shows twice rather than not at all.
        let approvals = gateway.store.open_approval_states(&filter, CALLS_PER_PAGE).await?;
        approvals.into_iter().for_each(|approval| self.add(&mut scan, approval));
        for pages in 1.. {
            let _counted_memory = gateway.memory.charge(scan.counted.capacity() * size_of::<Uuid>());
            let mut page = gateway.store.call_states(&filter, CALLS_PER_PAGE + 1).await?;
            let has_more = page.len() > CALLS_PER_PAGE;
            page.truncate(CALLS_PER_PAGE);
            filter.cursor = page.last().map(|last| last.id.clone());
            page.into_iter().for_each(|call| self.add(&mut scan, call));
            scan.entries.sort_by_key(|entry| entry.state.kind());
            scan.entries.truncate(max_entries);
            if !has_more {
                break;
            } else if pages * CALLS_PER_PAGE >= MAX_CALLS {
                scan.totals.gaps.insert(Gap::Unscanned);
                break;
            }
        }
        // Nothing is left of a deleted record, so no conversation is known to be whole.
        scan.totals.gaps.extend(gateway.settings.config().retention.records.map(Gap::Deleted));
        Ok(Scan { counted: HashSet::new(), ..scan })
    }

    fn scope(&self) -> Scope<'_> {
        self.log.caller.scope(Role::Auditor)
    }

    fn filter(self) -> RecordFilter {
        let (caller, project) = match self.scope() {
            Scope::All => (None, None),
            Scope::Project(project) => (None, Some(project.into())),
            Scope::Own(name) => (Some(name.into()), Some(self.log.caller.project.to_string())),
        };
        let (conversation_id, on_behalf_of) = (Some(self.conversation_id.into()), self.end_user.map(String::from));
        RecordFilter { conversation_id, caller, project, on_behalf_of, ..RecordFilter::default() }
    }

    /// An agent's summary goes into one user's prompt, so it has the calls of one principal, although a backend may read
    /// the records of all its users. Auditors and admins get what they may read.
    fn covers(self, owner: Principal) -> bool {
        match self.scope() {
            Scope::Own(_) => owner == self.log.caller.principal(self.end_user),
            Scope::All | Scope::Project(_) => {
                let is_for_user = self.end_user.is_none_or(|user| owner.on_behalf_of == Some(user));
                is_for_user && self.log.caller.may_read(Role::Auditor, owner)
            }
        }
    }

    fn add(self, scan: &mut Scan, call: CallState) {
        if !self.covers(call.principal()) {
            scan.totals.gaps.insert(Gap::EndUsers);
            return;
        }
        let state = State::of(&call);
        // A child that changes nothing was never in the agent's history, and its parent's line speaks for it.
        if call.is_child && (state.kind() == Kind::Other || state == State::Running && !call.possible_write) {
            return;
        }
        let is_own = call.principal() == self.log.caller.principal(self.end_user);
        let is_visible = self.log.may_see_call(call.skill.as_deref(), &call.caller, &call.status);
        // An allow list hides a skill's records, but the reader must still learn that a write of its own is missing.
        if !is_visible && !is_own {
            return;
        }
        let approval_id = call.approval_id.as_ref().filter(|_| state.is_approval());
        let subject = approval_id.or(call.ran_id.as_ref()).unwrap_or(&call.id);
        if subject.parse().is_ok_and(|id| !scan.counted.insert(id)) {
            return;
        }
        scan.totals.add(state.kind());
        if !is_visible {
            return;
        }
        // Under a business key the call that ran may be someone else's. The replay's own record has its result too.
        let may_read_subject = state.is_approval() || call.ran_by().is_some_and(|owner| self.covers(owner));
        let is_here = may_read_subject && call.ran_conversation_id.as_deref() == Some(self.conversation_id);
        scan.entries.push(Entry {
            id: if may_read_subject { subject } else { &call.id }.clone(),
            state,
            ran_elsewhere: call.ran_by().is_some() && !is_here,
            skill: call.skill,
            parent_skill: call.parent_skill.filter(|skill| self.log.may_see_skill(skill)),
            status: call.status,
            owner: (!is_own).then_some([Some(call.caller), Some(call.project), call.on_behalf_of]),
        });
    }
}

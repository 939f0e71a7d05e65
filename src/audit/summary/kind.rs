//! What a summary says has become of a call, and how much that matters.

use crate::{
    envelope::Code,
    store::{RUNNING, SUCCESS, approvals::ApprovalStatus, conversation::CallState},
};

/// The kinds that a summary counts, from the one that it least wants to leave out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Kind {
    Doubt,
    PendingApproval,
    UnusedApproval,
    Running,
    Write,
    FailedWrite,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    InDoubt,
    Running,
    /// The call has not run, and this is what has become of the approval that it asked for.
    Asked(ApprovalStatus),
    Done,
    /// The write was in doubt, until an admin found that it took effect.
    FoundDone,
    /// The write took effect, but its result could not be used.
    DoneWithoutResult,
    /// The write was in doubt, until an admin found that it took no effect.
    FoundNotDone,
    FailedWrite,
    /// The call got the answer of an earlier one, whose record is gone. That may have been a write.
    Replayed,
    Read,
    FailedRead,
    DryRun,
    NotRun,
}

impl State {
    pub fn of(call: &CallState) -> Self {
        let is_success = call.status == SUCCESS;
        let approval = call.approval_status.as_deref().and_then(|status| status.parse().ok());
        match approval.filter(|_| call.ran_by().is_none()) {
            Some(status) => Self::Asked(status),
            None if call.in_doubt => Self::InDoubt,
            None if call.ran_id.is_some() && call.ran_by().is_none() => Self::Replayed,
            None if call.status == RUNNING => Self::Running,
            None if call.is_resolved && is_success => Self::FoundDone,
            None if call.is_resolved => Self::FoundNotDone,
            None if call.cached => Self::Read,
            None => match (call.executed, call.possible_write, is_success) {
                (true, true, true) => Self::Done,
                (true, true, false) if call.status == Code::InvalidOutput.as_str() => Self::DoneWithoutResult,
                (true, true, false) => Self::FailedWrite,
                (true, false, true) => Self::Read,
                (true, false, false) => Self::FailedRead,
                (false, _, true) => Self::DryRun,
                (false, _, false) => Self::NotRun,
            },
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::InDoubt => Kind::Doubt,
            Self::Asked(ApprovalStatus::Pending) => Kind::PendingApproval,
            Self::Asked(ApprovalStatus::Approved) => Kind::UnusedApproval,
            Self::Running => Kind::Running,
            Self::Done | Self::FoundDone | Self::DoneWithoutResult | Self::Replayed => Kind::Write,
            // The call that used this approval is no longer kept, and may have been a write.
            Self::Asked(ApprovalStatus::Used) => Kind::Write,
            Self::FailedWrite | Self::FoundNotDone => Kind::FailedWrite,
            Self::Asked(ApprovalStatus::Denied | ApprovalStatus::Expired) => Kind::Other,
            Self::Read | Self::FailedRead | Self::DryRun | Self::NotRun => Kind::Other,
        }
    }

    /// Whether the line is about an approval, and not about a record.
    pub fn is_approval(self) -> bool {
        matches!(self, Self::Asked(_))
    }
}

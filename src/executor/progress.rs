//! Carries what a running skill says of its progress to those who follow it: its record, and an MCP client.

use std::{collections::VecDeque, sync::Arc};

use tokio::sync::watch;

use crate::{json::JsonView, store::Progress, text::clip, trust::Mask};

/// A follower that is further behind than this gets only the latest report, so a skill may report as often as it likes.
const KEPT_REPORTS: usize = 16;
/// This is far more than is shown of a message, so that a value at the end of what is shown is whole when it is masked.
const MAX_MESSAGE_CHARS: usize = 2000;

/// The reports of one call. Its clones share them.
#[derive(Clone, Default)]
pub struct ProgressFeed(watch::Sender<Reports>);

#[derive(Default)]
struct Reports {
    count: usize,
    latest: VecDeque<Progress>,
    secrets: Option<Arc<Mask>>,
}

pub struct ProgressFollower {
    reports: watch::Receiver<Reports>,
    seen: usize,
}

impl ProgressFeed {
    /// Masks these values in every later report.
    pub fn hide(&self, secrets: &Arc<Mask>) {
        if !secrets.is_empty() {
            self.0.send_if_modified(|reports| {
                reports.secrets = Some(secrets.clone());
                false
            });
        }
    }

    /// Adds a report, which has the fields of MCP's progress notification. One with no usable number is dropped.
    pub fn report(&self, fields: JsonView) {
        // Going through a float bounds the digits, and refuses what no client could read.
        let number = |name| {
            let number = fields.field(name).as_number()?.parse().ok().filter(|it: &f64| it.is_finite())?;
            number.to_string().parse().ok()
        };
        let Some(progress) = number("progress") else { return };
        let mut message = fields.field("message").as_text().map(|text| clip(&text, MAX_MESSAGE_CHARS).into_owned());
        self.0.send_modify(|reports| {
            message.iter_mut().zip(&reports.secrets).for_each(|(message, secrets)| secrets.excerpt(message));
            if reports.latest.len() == KEPT_REPORTS {
                reports.latest.pop_front();
            }
            reports.latest.push_back(Progress { progress, total: number("total"), message });
            reports.count += 1;
        });
    }

    pub fn latest(&self) -> Option<Progress> {
        self.0.borrow().latest.back().cloned()
    }

    pub fn follow(&self) -> ProgressFollower {
        ProgressFollower { reports: self.0.subscribe(), seen: 0 }
    }
}

impl ProgressFollower {
    /// Waits until `take` has something to give.
    pub async fn wait(&mut self) {
        let has_ended = self.reports.wait_for(|reports| reports.count > self.seen).await.is_err();
        if has_ended {
            std::future::pending().await
        }
    }

    /// The reports that this follower has not had, oldest first.
    pub fn take(&mut self) -> Vec<Progress> {
        let reports = self.reports.borrow();
        let unseen = reports.count - std::mem::replace(&mut self.seen, reports.count);
        let given = if unseen > KEPT_REPORTS { 1 } else { unseen };
        reports.latest.range(reports.latest.len() - given..).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::json::JsonText;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_follower_gets_reports_in_order_and_always_the_latest(bursts in prop::collection::vec(0..40_u32, 0..8)) {
            let feed = ProgressFeed::default();
            let (mut follower, mut sent) = (feed.follow(), 0);
            for burst in bursts {
                for _ in 0..burst {
                    sent += 1;
                    feed.report(JsonText::from(json!({"progress": sent})).view());
                }
                let first = if burst as usize > KEPT_REPORTS { sent } else { sent + 1 - burst };
                let taken: Vec<_> = follower.take().iter().map(|report| report.progress.as_u64().unwrap() as u32).collect();
                prop_assert_eq!(taken, Vec::from_iter(first..=sent));
            }
        }
    }
}

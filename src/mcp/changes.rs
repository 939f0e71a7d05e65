//! Tells clients when the skills that serve have changed.

use std::{convert::Infallible, sync::Arc};

use axum::response::{
    IntoResponse, Sse,
    sse::{Event, KeepAlive},
};
use futures_util::{StreamExt, stream};
use rmcp::service::SubscriptionContext;
use serde_json::json;
use tokio::sync::watch;

use crate::{catalog::CatalogEntry, gateway::Gateway, skill::Run};

struct Changes {
    gateway: Arc<Gateway>,
    swaps: watch::Receiver<()>,
    revisions: Revisions,
}

struct Revisions {
    of_tools: Vec<String>,
    of_packages: Vec<String>,
}

/// The tools have changed, and perhaps the packages among them, whose files are resources.
struct Change {
    has_packages: bool,
}

impl Changes {
    fn new(gateway: &Arc<Gateway>) -> Self {
        Self { swaps: gateway.loader.changes(), revisions: Revisions::of(gateway), gateway: gateway.clone() }
    }

    /// Waits for the next change. It returns `None` once the gateway is stopping.
    async fn next(&mut self) -> Option<Change> {
        loop {
            self.gateway.stopping.run_until_cancelled(self.swaps.changed()).await?.ok()?;
            let before = std::mem::replace(&mut self.revisions, Revisions::of(&self.gateway));
            if before.of_tools != self.revisions.of_tools {
                return Some(Change { has_packages: before.of_packages != self.revisions.of_packages });
            }
        }
    }
}

impl Revisions {
    fn of(gateway: &Gateway) -> Self {
        let catalog = gateway.loader.catalog();
        let packages = catalog.serving().filter(|skill| matches!(skill.run, Run::Instructions(_)));
        // The callers who are excepted from a pin get other revisions than those that serve for everyone.
        let staged = catalog.entries().iter().filter_map(|CatalogEntry { switches, .. }| {
            let except = Some(&switches.pinned.as_ref()?.except).filter(|except| !except.is_empty())?;
            Some(format!("{except:?} {:?}", switches.newest_revision))
        });
        Self {
            of_tools: catalog.serving().map(|skill| skill.revision.clone()).chain(staged.clone()).collect(),
            of_packages: packages.map(|skill| skill.revision.clone()).chain(staged).collect(),
        }
    }
}

/// The event stream that a legacy client opens with GET.
pub fn stream(gateway: &Arc<Gateway>) -> impl IntoResponse + use<> {
    let changes = stream::unfold(Changes::new(gateway), async |mut changes| Some((changes.next().await?, changes)));
    let lists = changes
        .flat_map(|change| stream::iter(["tools"].into_iter().chain(change.has_packages.then_some("resources"))));
    let notice = |list| json!({"jsonrpc": "2.0", "method": format!("notifications/{list}/list_changed")});
    let events = lists.map(move |list| Ok::<_, Infallible>(Event::default().data(notice(list).to_string())));
    Sse::new(events).keep_alive(KeepAlive::default())
}

/// Serves a modern client's subscription until it ends.
pub async fn notify(gateway: &Arc<Gateway>, subscription: &SubscriptionContext) {
    let mut changes = Changes::new(gateway);
    let notify = async {
        while let Some(change) = changes.next().await {
            // Sending fails for a client that did not ask for that notice.
            _ = subscription.sink().notify_tool_list_changed().await;
            if change.has_packages {
                _ = subscription.sink().notify_resource_list_changed().await;
            }
        }
    };
    tokio::select! {
        () = notify => {}
        () = subscription.cancelled() => {}
    }
}

//! The delivery of events to the webhook.

use std::collections::BTreeSet;
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use crate::{
    approvals::{ask, decide},
    events::{feed, shop},
    support::*,
};

pub struct Receiver {
    server: Server,
    accepted: Arc<Mutex<Vec<Value>>>,
    is_down: Arc<AtomicBool>,
}

impl Receiver {
    /// `status` says how it answers an event while it is not down.
    pub fn start(status: impl Fn(&Value) -> u16 + Send + Sync + 'static) -> Self {
        let (accepted, is_down) = (Arc::<Mutex<Vec<Value>>>::default(), Arc::<AtomicBool>::default());
        let (events, down) = (accepted.clone(), is_down.clone());
        let server = Server::start(move |request, _| {
            let event = parse(&request.body);
            let status = if down.load(Ordering::SeqCst) { 503 } else { status(&event) };
            events.lock().unwrap().extend((status == 200).then_some(event));
            respond(status, &[], "")
        });
        Self { server, accepted, is_down }
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::SeqCst);
    }

    #[track_caller]
    pub fn await_accepted(&self, count: usize) -> Value {
        eventually(&format!("{count} events are accepted"), || self.accepted.lock().unwrap().len() >= count);
        self.accepted.lock().unwrap().clone().into()
    }
}

pub fn with_webhook<'a>(site: &'a Site, receiver: &Receiver) -> &'a Site {
    site.set(json!({"approvals": {"webhook_url": receiver.server.url, "webhook_secret": "shared"}}))
}

#[test]
fn events_outlast_an_outage_and_a_kill_and_arrive_in_order_as_they_were() {
    let (site, receiver) = (shop(Site::new()), Receiver::start(|_| 200));
    let gateway = site.start();
    ask(&gateway, 1);
    gateway.stop();

    receiver.set_down(true);
    let gateway = with_webhook(&site, &receiver).start();
    let approval = ask(&gateway, 81);
    let pending = gateway.get(&approval).ok();
    let approved = decide(&gateway, &approval, "approve").ok();
    gateway.call("refund", json!({"order": 81})).data();
    eventually("the console says why", || gateway.get("/ui/events").text.contains("the receiver answered 503"));
    drop(gateway);

    receiver.set_down(false);
    let _restarted = site.start();
    let id = text(&pending["id"]);
    assert_eq!(
        receiver.await_accepted(2),
        json!([
            {"id": format!("{id}.pending"), "type": "approval.pending", "approval": pending},
            {"id": format!("{id}.approved"), "type": "approval.approved", "approval": approved},
        ]),
        "nothing from before the webhook was configured is sent"
    );
}

#[test]
fn two_replicas_deliver_each_chosen_event_once_and_either_goes_on_alone() {
    let (site, receiver) = (shop(Site::new()), Receiver::start(|_| 200));
    let budget = json!({"name": "quiet", "skills": ["echo"], "max": 100, "warn_at": "1%", "every": "1h"});
    site.set(json!({"approvals": {"webhook_events": ["call.*"]}, "budgets": [budget]}));
    with_webhook(&site, &receiver).with_shared_database();
    let replicas = [site.replica("a"), site.replica("b")];
    together(12, |n| (ask(&replicas[n % 2], n as u32), replicas[n % 2].run("echo").data()));
    let [first, second] = replicas;
    first.stop();
    ask(&second, 81);
    let sent = |events: &Value| BTreeSet::from_iter(items(events).iter().map(|event| event["id"].to_string()));
    let (accepted, expected) = (receiver.await_accepted(38), feed(&second, "type=call.*,approval.*"));
    assert_eq!((sent(&accepted), items(&accepted).len()), (sent(&expected), 38));
    assert_eq!(items(&accepted).last(), items(&expected).last());

    site.set(json!({"approvals": {"webhook_events": ["call.finish"]}}));
    says!(site.cli(&["serve"]).unwrap_err(), "approvals.webhook_events", "call.finished");
}

#[test]
fn an_event_is_given_up_only_when_the_receiver_accepts_a_later_one() {
    let has_wrong_secret = Arc::new(AtomicBool::new(true));
    let refuses_all = has_wrong_secret.clone();
    let receiver = Receiver::start(move |event| match event["approval"]["arguments"]["order"].as_u64() {
        _ if refuses_all.load(Ordering::SeqCst) => 401,
        Some(2 | 3) => 422,
        _ => 200,
    });
    let gateway = with_webhook(&shop(Site::new()), &receiver).start();
    let approvals = [1, 2, 3, 4, 5].map(|order| ask(&gateway, order).replace("/approvals/", ""));
    eventually("every event has been refused", || {
        receiver.server.requests().iter().any(|it| it.body.contains(&approvals[4]))
    });
    has_wrong_secret.store(false, Ordering::SeqCst);
    assert_eq!(each(&receiver.await_accepted(3), "/approval/arguments/order"), json!([1, 4, 5]));
    let given_up = each(&feed(&gateway, "type=webhook.refused"), "/details/event_id");
    assert_eq!(given_up, json!([1, 2].map(|at| format!("{}.pending", approvals[at]))));
}

//! The delivery of events to the webhook.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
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
fn a_refused_event_holds_up_no_other_and_is_tried_again_for_days() {
    let (site, is_mended) = (shop(Site::new()), Arc::new(AtomicBool::new(false)));
    let takes_second = is_mended.clone();
    let receiver = Receiver::start(move |event| match event["approval"]["arguments"]["order"].as_u64() {
        Some(1) => 422,
        Some(2) if !takes_second.load(Ordering::SeqCst) => 502,
        _ => 200,
    });
    let gateway = with_webhook(&site, &receiver).start();
    let never_taken = format!("{}.pending", ask(&gateway, 1).replace("/approvals/", ""));
    _ = [2, 3].map(|order| ask(&gateway, order));
    assert_eq!(each(&receiver.await_accepted(1), "/approval/arguments/order"), json!([3]));
    says!(gateway.get("/ui/events").text, "has refused 2 events", never_taken, "422");
    gateway.stop();

    site.sql("UPDATE webhook_retries SET first_refused_ms = first_refused_ms - 5 * 86400000, due_ms = due_ms + 300000");
    is_mended.store(true, Ordering::SeqCst);
    let gateway = site.start();
    assert_eq!(each(&receiver.await_accepted(2), "/approval/arguments/order"), json!([3, 2]));
    eventually("nothing waits", || !gateway.get("/ui/events").text.contains("has refused"));
    has!(feed(&gateway, "type=webhook.refused"), [{"details": {"event_id": never_taken}}]);
}

#[test]
fn a_webhook_that_was_added_just_before_a_kill_misses_nothing() {
    let (site, receiver) = (shop(Site::new()), Receiver::start(|_| 200));
    receiver.set_down(true);
    let gateway = site.start();
    ask(&gateway, 1);
    with_webhook(&site, &receiver).reconfigure(json!({}));
    gateway.post("/config/reload", Value::Null).ok();
    ask(&gateway, 2);
    drop(gateway);

    receiver.set_down(false);
    let restarted = site.start();
    ask(&restarted, 3);
    assert_eq!(receiver.await_accepted(1)[0]["approval"]["arguments"]["order"], 2);
}

#[test]
fn a_webhook_whose_position_is_damaged_goes_on_with_new_events() {
    let (site, receiver) = (shop(Site::new()), Receiver::start(|_| 200));
    let gateway = with_webhook(&site, &receiver).start();
    ask(&gateway, 1);
    receiver.await_accepted(1);
    gateway.stop();

    site.sql("UPDATE shared_values SET value = 'damaged' WHERE name = 'webhook_delivery'");
    let restarted = site.start();
    ask(&restarted, 2);
    assert_eq!(each(&receiver.await_accepted(2), "/approval/arguments/order"), json!([1, 2]));
}

#[test]
fn a_webhook_that_is_added_or_moved_while_running_misses_nothing() {
    let (site, old, new) = (shop(Site::new()), Receiver::start(|_| 401), Receiver::start(|_| 200));
    let gateway = site.start();
    let switch_to = |receiver| {
        with_webhook(&site, receiver).reconfigure(json!({}));
        gateway.post("/config/reload", Value::Null).ok();
    };
    ask(&gateway, 1);
    switch_to(&old);
    _ = [2, 3].map(|order| ask(&gateway, order));
    eventually("the first receiver has been tried", || !old.server.requests().is_empty());
    switch_to(&new);
    assert_eq!(each(&new.await_accepted(2), "/approval/arguments/order"), json!([2, 3]));
}

//! Turns a reply into a stream of events if something has to reach the client before it: progress, or a request.
//!
//! rmcp could do that too, but it would then write the result, which `message.rs` keeps away from it.

use std::{future::pending, sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, future::BoxFuture, stream};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    executor::{ProgressFeed, ProgressFollower},
    gateway::Gateway,
    http::large_reply,
    store::Progress,
};

/// The least time between two batches of progress.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);
/// A stream that has begun gets a comment this often, so that no proxy takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// What reaches the client of one request ahead of its reply.
pub struct Notices {
    /// Present if the request has a progress token.
    progress: Option<ProgressNotices>,
    requests: mpsc::Receiver<Value>,
}

struct ProgressNotices {
    token: Value,
    follower: ProgressFollower,
    last_sent: Option<f64>,
    paused_until: Instant,
}

impl Notices {
    pub fn new(progress_token: &Value, feed: &ProgressFeed) -> (Self, mpsc::Sender<Value>) {
        let progress = (progress_token.is_string() || progress_token.is_number()).then(|| ProgressNotices {
            token: progress_token.clone(),
            follower: feed.follow(),
            last_sent: None,
            paused_until: Instant::now(),
        });
        let (sender, requests) = mpsc::channel(1);
        (Self { progress, requests }, sender)
    }

    /// Returns the reply as it is if nothing comes before it.
    pub async fn send_before(mut self, mut reply: BoxFuture<'static, Response>, gateway: Arc<Gateway>) -> Response {
        let first = tokio::select! {
            biased;
            response = &mut reply => match self.take_progress() {
                none if none.is_empty() => return response,
                events => return event_stream(end_of_stream(events, response, &gateway)),
            },
            events = self.next() => events,
        };
        let others = stream::unfold(Some((self, reply, gateway)), async |unfinished| {
            let (mut notices, mut reply, gateway) = unfinished?;
            let events = tokio::select! {
                biased;
                response = &mut reply => return Some((end_of_stream(notices.take_progress(), response, &gateway), None)),
                events = notices.next() => events,
                () = sleep(KEEP_ALIVE) => ":\n\n".into(),
            };
            Some((Body::from(events), Some((notices, reply, gateway))))
        });
        event_stream(Body::from_stream(stream::iter([first.into()]).chain(others).flat_map(Body::into_data_stream)))
    }

    async fn next(&mut self) -> String {
        let progress = async {
            let Some(progress) = &mut self.progress else { return pending().await };
            progress.follower.wait().await;
            sleep_until(progress.paused_until).await;
        };
        tokio::select! {
            Some(request) = self.requests.recv() => event(&request),
            () = progress => self.take_progress(),
        }
    }

    fn take_progress(&mut self) -> String {
        let Some(ProgressNotices { token, follower, last_sent, paused_until }) = &mut self.progress else {
            return String::new();
        };
        *paused_until = Instant::now() + PROGRESS_PAUSE;
        let notice = |report| {
            let mut params = json!(report);
            // The protocol wants each number above the last. A retried read starts again, and a skill may only change its message.
            let reported = params["progress"].as_f64().unwrap_or_default();
            let sent = *last_sent.insert(last_sent.map_or(reported, |last| reported.max(last.next_up()).min(f64::MAX)));
            if sent != reported {
                params["progress"] = sent.into();
            }
            params["progressToken"] = token.clone();
            event(&json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}))
        };
        follower.take().into_iter().map(Progress::shortened).map(notice).collect()
    }
}

fn event(message: &Value) -> String {
    format!("data: {message}\n\n")
}

/// These events, and then the reply as one more. Its JSON is compact, and so on one line.
fn end_of_stream(events: String, reply: Response, gateway: &Gateway) -> Body {
    let parts = [Body::from(events + "data: "), large_reply::deliver(gateway, reply).into_body(), Body::from("\n\n")];
    Body::from_stream(stream::iter(parts).flat_map(Body::into_data_stream))
}

fn event_stream(body: Body) -> Response {
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    // nginx would otherwise hold the events back until its buffer is full.
    (headers, [("x-accel-buffering", "no")], body).into_response()
}

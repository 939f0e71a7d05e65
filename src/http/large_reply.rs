//! Sends large replies piece by piece, and keeps their memory counted until the client has read them.
//!
//! A client that reads slowly keeps that memory from other work. So once a reply has taken `http.body_timeout`, or
//! its client has stopped reading, it is broken off as soon as other work waits for memory.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture, stream};
use http_body_util::BodyExt;
use tokio::{sync::mpsc, time::sleep};

use crate::{
    envelope::Failure,
    gateway::Gateway,
    memory::{Memory, Reservation},
};

/// A reply of up to this size is handed to the connection whole, and a larger one in pieces of this size.
pub const PIECE_BYTES: usize = 16 * 1024;
/// A client that takes no piece for this long has stopped reading.
const MAX_STALL: Duration = Duration::from_secs(5);

/// Takes the bytes of a reply, as fast as the client reads them.
pub struct ReplyWriter {
    pieces: mpsc::Sender<io::Result<Bytes>>,
    memory: Memory,
}

/// Why a reply was not written to its end.
pub enum BrokenOff {
    ClientLeft,
    ClientStalled,
    Failed(Failure),
}

type Writing = Box<dyn FnOnce(ReplyWriter) -> BoxFuture<'static, Result<(), BrokenOff>> + Send>;

/// Stands in a response's extensions for a body that `deliver` is still to write.
#[derive(Clone)]
struct PendingBody(Arc<Mutex<Option<Writing>>>);

/// Marks a response whose body all requests share, so that it costs no memory of its own.
#[derive(Clone)]
pub struct SharedBody;

impl From<Failure> for BrokenOff {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl ReplyWriter {
    /// The pieces are copies, or the connection would keep all of `bytes` alive after the reply was broken off.
    pub async fn write(&self, bytes: impl AsRef<[u8]>) -> Result<(), BrokenOff> {
        for piece in bytes.as_ref().chunks(PIECE_BYTES) {
            let place = tokio::select! {
                biased;
                place = self.pieces.reserve() => place.map_err(|_| BrokenOff::ClientLeft)?,
                () = async { sleep(MAX_STALL).await; self.memory.room_wanted().await } => return Err(BrokenOff::ClientStalled),
            };
            place.send(Ok(Bytes::copy_from_slice(piece)));
        }
        Ok(())
    }
}

/// A response whose body `write` makes while it is being sent.
pub fn written_by<F>(write: impl FnOnce(ReplyWriter) -> F + Send + 'static) -> Response
where
    F: Future<Output = Result<(), BrokenOff>> + Send + 'static,
{
    let mut response = ([(header::CONTENT_TYPE, "application/json")], Body::empty()).into_response();
    let writing: Writing = Box::new(|writer| write(writer).boxed());
    response.extensions_mut().insert(PendingBody(Arc::new(Mutex::new(Some(writing)))));
    response
}

/// A response of JSON whose body is these parts in order. `memory` is kept until they have been sent.
pub fn of_parts(parts: Vec<Bytes>, mut memory: Reservation) -> Response {
    let length: usize = parts.iter().map(Bytes::len).sum();
    if length <= PIECE_BYTES {
        return ([(header::CONTENT_TYPE, "application/json")], parts.concat()).into_response();
    }
    memory.shrink_to(length);
    let mut response = written_by(async move |writer| {
        let _memory = memory;
        for part in parts {
            writer.write(part).await?;
        }
        Ok(())
    });
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    response
}

/// Starts writing a pending body, and treats any other large body in the same way. Every response passes through this.
pub fn deliver(gateway: &Gateway, mut response: Response) -> Response {
    let pending = response.extensions_mut().remove().and_then(|PendingBody(it)| it.lock().unwrap().take());
    let large = response.body().size_hint().exact().filter(|length| *length > PIECE_BYTES as u64);
    let writing = match (pending, large) {
        (Some(writing), _) => writing,
        (None, Some(length)) if response.extensions().get::<SharedBody>().is_none() => {
            let (mut body, memory) = (std::mem::take(response.body_mut()), gateway.memory.charge(length as usize));
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
            Box::new(move |writer: ReplyWriter| {
                Box::pin(async move {
                    let _memory = memory;
                    while let Some(Ok(frame)) = body.frame().await {
                        writer.write(frame.into_data().unwrap_or_default()).await?;
                    }
                    Ok(())
                }) as _
            })
        }
        _ => return response,
    };
    let (sender, mut pieces) = mpsc::channel(2);
    let (memory, patience) = (gateway.memory.clone(), gateway.config.http.body_timeout);
    tokio::spawn(async move {
        let cause = tokio::select! {
            written = writing(ReplyWriter { pieces: sender.clone(), memory: memory.clone() }) => match written {
                Ok(()) | Err(BrokenOff::ClientLeft) => return,
                Err(BrokenOff::ClientStalled) => "Its client has stopped reading, and other work needs its memory.".into(),
                Err(BrokenOff::Failed(failure)) => failure.message,
            },
            () = sender.closed() => return,
            () = async { sleep(patience).await; memory.wanted().await } => {
                "It took longer than `http.body_timeout`, and other work needs its memory.".into()
            }
        };
        tracing::warn!(cause, "a reply was broken off");
        // The error closes the connection, so that the client cannot take what it has got for the whole.
        _ = sender.send(Err(io::Error::other(cause))).await;
    });
    response.map(|_| Body::from_stream(stream::poll_fn(move |context| pieces.poll_recv(context))))
}

//! Stand-ins for outside services, on loopback.

use std::{
    io, iter,
    net::{Shutdown, TcpListener, TcpStream},
    process,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, Method, Response, Uri},
};

/// A port that no other test takes, even while nothing listens on it. It lies below those that the system gives to
/// servers that ask for any port, and each test process starts at a place of its own.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 12_000 + (process::id() * 500 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000;
    iter::repeat_with(|| next() as u16).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: String,
    /// The body as it was sent, for one that is not text.
    pub bytes: Bytes,
}

pub fn respond(status: u16, headers: &[(&str, &str)], body: impl ToString) -> Response<Body> {
    let response = headers.iter().fold(Response::builder(), |response, (name, value)| response.header(*name, *value));
    response.status(status).body(body.to_string().into()).unwrap()
}

/// An HTTP server that keeps what it is sent.
pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Server {
    /// `answer` also gets the number of requests before this one.
    pub fn start(answer: impl Fn(&Request, usize) -> Response<Body> + Send + Sync + 'static) -> Self {
        let (requests, answer) = (Arc::<Mutex<Vec<Request>>>::default(), Arc::new(answer));
        let seen = requests.clone();
        let handle = move |method: Method, uri: Uri, headers: HeaderMap, bytes: Bytes| async move {
            let body = String::from_utf8_lossy(&bytes).into();
            let request = Request { method: method.to_string(), target: uri.to_string(), headers, body, bytes };
            let mut seen = seen.lock().unwrap();
            seen.push(request.clone());
            answer(&request, seen.len() - 1)
        };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
        Self { url, requests, _runtime: runtime }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// A network in front of a port, whose connections a test can cut.
pub struct Proxy {
    pub port: u16,
    streams: Arc<Mutex<Vec<TcpStream>>>,
    is_down: Arc<AtomicBool>,
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), streams: Arc::default(), is_down: Arc::default() };
        let (streams, is_down) = (proxy.streams.clone(), proxy.is_down.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut streams = streams.lock().unwrap();
                let far = (!is_down.load(Ordering::SeqCst)).then(|| TcpStream::connect(("127.0.0.1", port)));
                let Some(Ok(far)) = far else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    _ = to.set_nodelay(true);
                    std::thread::spawn(move || {
                        _ = io::copy(&mut from, &mut to);
                        _ = to.shutdown(Shutdown::Both);
                    });
                }
                // Connections that have ended would otherwise hold their descriptors until the next cut.
                streams.retain(|stream| stream.peer_addr().is_ok());
                streams.extend([near, far]);
            }
        });
        proxy
    }

    pub fn cut(&self) {
        self.streams.lock().unwrap().drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    /// While it is down, it also drops new connections.
    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::SeqCst);
        if is_down {
            self.cut();
        }
    }
}

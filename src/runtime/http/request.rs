//! A request that is ready to leave, and that can be sent again if it is redirected.

use reqwest::{Client, Method, header::HeaderMap};
use url::Url;

use super::{body::Body, error::BuildError};

/// The HTTP library cannot send a URL that is much longer than this.
const MAX_URL_BYTES: usize = 65_000;

pub struct Request {
    pub method: Method,
    /// It has no user or password, since those travel as a header.
    pub url: Url,
    /// `Content-Length` is not among these. It is taken from the body.
    pub headers: HeaderMap,
    pub body: Option<Body>,
}

impl Request {
    /// Moves a user and a password in the URL into an `Authorization` header.
    pub fn new(client: &Client, method: Method, url: Url) -> Result<Self, BuildError> {
        let built = client.request(method.clone(), url).build();
        let mut built = built.map_err(|error| BuildError::Setup(error.without_url().to_string()))?;
        Ok(Self { method, headers: std::mem::take(built.headers_mut()), url: built.url().clone(), body: None })
    }
}

pub fn check_url_size(bytes: usize) -> Result<(), String> {
    if bytes > MAX_URL_BYTES { Err(format!("the URL would be longer than {MAX_URL_BYTES} bytes")) } else { Ok(()) }
}

//! A kept-alive HTTP connection. The tests are built without optimization, and there reqwest spends more time on a
//! request than a release build of the gateway does.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use crate::support::*;

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Returns the reply's JSON. Each line of `headers` ends in CRLF.
    pub fn post(&mut self, path: &str, headers: &str, body: &[u8], patience: Duration) -> io::Result<Value> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
        let head =
            format!("POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat())?;
        let (mut line, mut length) = (String::new(), None);
        while line != "\r\n" {
            line.clear();
            if self.0.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            length = length.or(line.strip_prefix("content-length: ").and_then(|it| it.trim_end().parse().ok()));
        }
        let mut reply = vec![0; length.ok_or_else(|| io::Error::other("the reply states no length"))?];
        self.0.read_exact(&mut reply)?;
        Ok(serde_json::from_slice(&reply)?)
    }
}

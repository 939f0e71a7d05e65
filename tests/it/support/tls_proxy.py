"""Usage: tls_proxy.py PORT [CLIENT_AUTHORITY]. Puts TLS in front of a port on loopback, and prints its own port."""

import asyncio
import ssl
import sys


async def copy(reader, writer):
    while chunk := await reader.read(65536):
        writer.write(chunk)
    writer.close()


async def forward(near_reader, near_writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(copy(near_reader, far_writer), copy(far_reader, near_writer), return_exceptions=True)


async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.crt", "server.key")
    if len(sys.argv) > 2:
        context.load_verify_locations(sys.argv[2])
        context.verify_mode = ssl.CERT_REQUIRED
    server = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())

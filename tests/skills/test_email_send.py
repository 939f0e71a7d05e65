import base64
import email
import email.policy
import socketserver
import ssl
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

from support import load

skill = load("examples/skills/email_send")


class Session(socketserver.StreamRequestHandler):
    """Just enough of an SMTP server."""

    def secure(self):
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()

    def finish(self):
        super().finish()
        self.request.close()

    def handle(self):
        server = self.server
        if server.security == "tls":
            self.secure()
        self.wfile.write(b"220 ready\r\n")
        while line := self.rfile.readline().decode().strip():
            server.commands.append(line)
            verb, reply = line.split()[0].upper(), "250 ok"
            if verb == "EHLO":
                reply = "250-hello\r\n" + "250-STARTTLS\r\n" * (server.security == "starttls") + "250 AUTH PLAIN"
            elif verb == "STARTTLS":
                self.wfile.write(b"220 go on\r\n")
                self.secure()
                continue
            elif verb == "AUTH":
                reply = "235 ok" if base64.b64decode(line.split()[2]).endswith(b"\0right") else "535 no"
            elif verb == "RCPT" and "unknown@" in line:
                reply = "550 no such user"
            elif verb == "DATA":
                self.wfile.write(b"354 go on\r\n")
                lines = (line.removeprefix(b".") for line in iter(self.rfile.readline, b".\r\n"))
                server.messages.append(email.message_from_bytes(b"".join(lines), policy=email.policy.default))
            if verb == server.hang_up_after:
                return
            self.wfile.write(f"{reply}\r\n".encode())


class EmailSend(unittest.TestCase):
    def setUp(self):
        self.server = server = socketserver.TCPServer(("127.0.0.1", 0), Session)
        server.commands, server.messages, server.security, server.hang_up_after = [], [], "none", None
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.settings = {
            "smtp_host": "127.0.0.1",
            "smtp_port": server.server_address[1],
            "smtp_security": "none",
            "sender": "Shop <shop@example.com>",
        }

    def send(self, password="right", **params):
        context = {"settings": self.settings, "secrets": {"SMTP_PASSWORD": password}, "invocation_id": "id-1"}
        return skill.run({"to": ["a@example.com"], "subject": "Hello", "body": "Text", **params}, context)

    def test_text_arrives_as_it_was_written(self):
        body = "你好 🎉\n.\nQUIT\n" + "long " * 400 + "\n"
        answer = self.send(subject="订单 81 已发货", body=body, cc=["b@example.com", "a@example.com"])
        self.assertEqual(answer, {"message_id": "<id-1@example.com>", "recipients": ["a@example.com", "b@example.com"]})
        [message] = self.server.messages
        self.assertEqual((message["Subject"], message["From"]), ("订单 81 已发货", "Shop <shop@example.com>"))
        self.assertEqual(message.get_content().replace("\r\n", "\n"), body)

    def test_header_injection_is_refused_before_connecting(self):
        for subject in ("Hi\r\nBcc: x@example.com", "Hi\n", "Hi\u2028x", "=?utf-8?q?Hi=0ABcc:_x@example.com?="):
            self.assertEqual(self.send(subject=subject)["code"], "invalid_subject")
        for address in ("a@example.com\nBcc: x@example.com", "a@example.com\n", "a@example.com, x@example.com", "a"):
            self.assertEqual(self.send(to=[address])["code"], "invalid_address")
            self.assertEqual(self.send(cc=[address])["code"], "invalid_address")
        self.assertEqual(self.server.commands, [])

    def test_one_refused_recipient_stops_the_whole_email(self):
        self.assertIn("unknown@example.com (550", self.send(cc=["unknown@example.com"])["error"])
        self.assertEqual(self.server.messages, [])

    def test_a_broken_connection_says_whether_the_email_may_have_left(self):
        self.server.hang_up_after = "RCPT"
        answer = self.send()
        self.assertEqual((answer["code"], answer["may_have_run"]), ("smtp_failed", False))
        self.server.hang_up_after = "DATA"
        answer = self.send()
        self.assertEqual((answer["code"], answer["may_have_run"]), ("may_have_sent", True))
        self.server.hang_up_after = "QUIT"
        self.assertIn("message_id", self.send())

    def test_mistakes_in_the_set_up_are_named(self):
        self.assertEqual(self.send(password="wrong")["code"], "login_failed")
        self.settings["smtp_security"] = "ssl"
        self.assertIn("smtp_security", self.send()["error"])
        self.settings.clear()
        self.assertIn("smtp_host", self.send()["error"])

    def test_the_password_is_not_sent_when_starttls_is_missing(self):
        del self.settings["smtp_security"]
        self.assertEqual(self.send()["code"], "smtp_failed")
        self.assertFalse([line for line in self.server.commands if line.startswith("AUTH")])

    def test_tls_needs_a_trusted_certificate(self):
        with tempfile.TemporaryDirectory() as directory:
            request = (
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
            )
            command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            self.server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.server.tls.load_cert_chain(f"{directory}/cert", f"{directory}/key")
            certificate = Path(directory, "cert").read_text()
        for security in ("starttls", "tls"):
            self.server.security = security
            self.settings.update(smtp_security=security, smtp_ca=None)
            self.assertIn("CERTIFICATE_VERIFY_FAILED", self.send()["error"])
            self.settings["smtp_ca"] = certificate
            self.assertIn("message_id", self.send())
        self.assertEqual(len(self.server.messages), 2)

"""Reads OTLP requests, one to a line, into OpenTelemetry's own messages, and prints their spans by name."""

import base64
import json
import sys
from pathlib import Path

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def with_protobuf_ids(fields):
    """OTLP's JSON differs from protobuf's own only in having ids in hex."""
    for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
        fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
    return fields


spans = {}
for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
    request = ParseDict(json.loads(line, object_hook=with_protobuf_ids), ExportTraceServiceRequest())
    for span in request.resource_spans[0].scope_spans[0].spans:
        assert span.name not in spans
        assert 0 < span.start_time_unix_nano < span.end_time_unix_nano
        spans[span.name] = {
            "trace": span.trace_id.hex(),
            "id": span.span_id.hex(),
            "parent": span.parent_span_id.hex(),
            "is_error": span.status.code == span.status.STATUS_CODE_ERROR,
            **{attribute.key: attribute.value.string_value for attribute in span.attributes},
        }
print(json.dumps(spans))

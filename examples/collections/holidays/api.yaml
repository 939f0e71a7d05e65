openapi: 3.1.0
info: {title: Holidays, version: "1"}
servers:
  - url: http://127.0.0.1:8000
paths:
  /{country}.json:
    get:
      operationId: listHolidays
      summary: Lists a country's public holidays that fall on the same date every year
      parameters:
        - {name: country, in: path, required: true, description: The country's code., schema: {type: string, enum: [de]}}
      responses:
        "200":
          description: The holidays, by their month and day.
          content:
            application/json: {}

"""Judges the documents in the JSON file named by the argument, and prints each one's errors."""

import json
import sys

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from openapi_spec_validator import OpenAPIV31SpecValidator


def errors(case):
    if "openapi" in case:
        return [error.message for error in OpenAPIV31SpecValidator(case).iter_errors()]
    validator = validator_for(case["schema"], default=Draft202012Validator)
    if "$schema" in case["schema"]:
        validator.check_schema(case["schema"])
    found = validator(case["schema"]).iter_errors(case["instance"])
    return [f"{error.json_path}: {error.message}" for error in found]


with open(sys.argv[1], encoding="utf-8") as file:
    json.dump([errors(case) for case in json.load(file)], sys.stdout)

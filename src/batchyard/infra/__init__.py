"""Sets up what the AWS Batch back end needs, as one CloudFormation stack."""
